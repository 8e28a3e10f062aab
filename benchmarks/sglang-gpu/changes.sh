#!/usr/bin/env bash
# Six unchanged launches and three real changes, of a model whose attention has a real cost. It
# takes 14 minutes on an H200. benchmarks/verdict.py scores such runs.
[ -d "${OUT:-}" ] || { echo "usage: OUT=DIR $0" >&2; exit 2; }
CONFIG=config-attention.json POOL=200000
source "$(dirname "$0")/gpu.sh"
FLAGS=(--mem-fraction-static 0.97 --chunked-prefill-size 4096 --cuda-graph-max-bs-decode 64)
LOAD=(--workload agentic --max-context 12k --time-scale 0.05 --conc 32 --duration 25 --grace 4
  --calibrate --calibrate-for 35)
running=()
trap 'save; stop "${running[@]}"' EXIT

# Three servers share the GPU, and the two that are idle sleep.
round() { # CHANGE FLAGS...
  local name port=$((32000 + 300 * rounds++))
  running=("same-$((2 * rounds - 1))" "$1" "same-$((2 * rounds))")
  serve "${running[0]}" "$port" "${FLAGS[@]}"
  serve "$1" $((port + 100)) "${FLAGS[@]}" "${@:2}"
  serve "${running[2]}" $((port + 200)) "${FLAGS[@]}"
  ready "${running[@]}" || exit
  for name in "${running[@]}"; do bench "$name" "$name" "${LOAD[@]}"; done
  stop "${running[@]}"
  sleep 3 # for the driver to free their memory
}

rounds=0
round kv-splits-7 --triton-attention-num-kv-splits 7
round small-graphs --cuda-graph-max-bs-decode 8
round kv-splits-3 --triton-attention-num-kv-splits 3
