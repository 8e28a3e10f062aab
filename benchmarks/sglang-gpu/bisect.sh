#!/usr/bin/env bash
# Eight builds of the large model. From FIRST_BAD on, each step takes SLOWER_US longer.
[ $# -ge 2 ] && [ -d "${OUT:-}" ] || { echo "usage: OUT=DIR $0 FIRST_BAD SLOWER_US [flags]" >&2; exit 2; }
CONFIG=config-large.json POOL=400000
source "$(dirname "$0")/gpu.sh"
trap save EXIT

for build in {1..8}; do slow "build-$build" "{\"decode_us\": $((build >= $1 ? $2 : 0))}"; done
python3 "$WORK/bench.py" bisect --vary build=1,2,3,4,5,6,7,8 --out "$RESULTS/bisect" \
  --serve "SLOW_FILE=$WORK/servers/build-{build}.slow bash $KIT/sglang.sh {port} --cuda-graph-max-bs-decode {conc}" \
  --workload agentic --max-context 8k --time-scale 0.05 --conc 16 --duration 10 --grace 3 \
  --calibrate-for 20 --gpu-metrics nvml "${@:3}"
echo "exit $?; GPU memory in use: $(nvidia-smi --query-gpu=memory.used --format=csv,noheader)"
