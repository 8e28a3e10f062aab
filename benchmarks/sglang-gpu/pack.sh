#!/usr/bin/env bash
# Run where there is a network. Fills DEST with everything that the GPU machine lacks.
# $PYTHON needs pip and huggingface_hub; a venv with treeplay installed has both.
set -euo pipefail
[ $# -eq 2 ] || { echo "usage: $0 TREEPLAY_CHECKOUT DEST" >&2; exit 2; }
here=$(cd "$(dirname "$0")" && pwd) python=${PYTHON:-python3}
mkdir -p "$2"
src=$(cd "$1" && pwd) dest=$(cd "$2" && pwd)

if ! cmp -s "$here/requirements.txt" "$dest/requirements.txt"; then
  tmp=$(mktemp -d)
  trap 'rm -rf "$tmp"' EXIT
  platforms=(--platform manylinux1_x86_64 --platform manylinux2014_x86_64)
  for n in 17 24 26 27 28 34; do platforms+=(--platform "manylinux_2_${n}_x86_64"); done
  "$python" -m pip install --quiet --no-deps --no-compile --only-binary :all: --target "$tmp/site" \
    --python-version 3.12 --implementation cp "${platforms[@]}" -r "$here/requirements.txt"
  # Image generation, and the Rust HTTP and gRPC servers, which are off by default.
  rm -rf "$tmp"/site/bin "$tmp"/site/sglang/multimodal_gen "$tmp"/site/sglang/srt/rust_extensions/*.so
  "$python" - "$tmp/tokenizer" <<'PY'
import json, pathlib, sys
from huggingface_hub import hf_hub_download

out = pathlib.Path(sys.argv[1])
out.mkdir()
for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
    text = pathlib.Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name)).read_text()
    if name == "tokenizer_config.json":
        text = json.dumps(json.loads(text) | {"model_max_length": 1 << 20})
    (out / name).write_text(text)
PY
  tar -C "$tmp" -czf "$dest/deps.tar.gz" site tokenizer
  cp "$here/requirements.txt" "$dest/"
fi

tar -C "$src" --exclude __pycache__ -czf "$dest/treeplay.tar.gz" bench.py treeplay
mkdir -p "$dest/shim"
cp "$here"/shim/*.py "$dest/shim/"
cp "$here"/{gpu.sh,sglang.sh,changes.sh,verdicts.sh,starts.sh,bisect.sh,kernels.sh,energy_counter.py,config*.json} "$dest/"
du -sh "$dest"
