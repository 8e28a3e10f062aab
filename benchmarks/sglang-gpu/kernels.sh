#!/usr/bin/env bash
# `ab --kernels` with and without one server flag. --random-seed=2 stands for no change.
[ $# -ge 1 ] && [ -d "${OUT:-}" ] || { echo "usage: OUT=DIR $0 FLAG [flags of ab]" >&2; exit 2; }
CONFIG=config-attention.json POOL=200000
source "$(dirname "$0")/gpu.sh"
trap save EXIT

slow ab '{}'
export SLOW_FILE=$WORK/servers/ab.slow
python3 "$WORK/bench.py" ab --kernels --vary "flag=--random-seed=1,$1" --out "$RESULTS/ab" \
  --serve "bash $KIT/sglang.sh {port} --chunked-prefill-size 4096 --cuda-graph-max-bs-decode 16 {flag}" \
  --workload agentic --max-context 8k --time-scale 0.05 --conc 4 --duration 4 --grace 1 \
  --calibrate-for 10 "${@:2}" 2> "$RESULTS/ab.err"
