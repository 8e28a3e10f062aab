#!/usr/bin/env bash
# Install Dynamo's front end and mock workers into the venv DIR. Safe to run again.
set -euo pipefail
[ $# -eq 1 ] || { echo "usage: $0 DIR" >&2; exit 2; }
here=$(cd "$(dirname "$0")" && pwd)
if ! cmp -s "$here/requirements.txt" "$1/requirements.txt"; then
  "${PYTHON:-python3.11}" -m venv --clear "$1"
  "$1/bin/python" -m pip install --quiet --no-deps --only-binary :all: -r "$here/requirements.txt"
  cp "$here/requirements.txt" "$1/"
fi
