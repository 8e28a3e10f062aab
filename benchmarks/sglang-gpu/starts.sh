#!/usr/bin/env bash
# Measure how much the small, CPU-bound model varies: four launches, each calibrated twice, and
# then one with a slower HTTP process. It takes 7 minutes.
[ -d "${OUT:-}" ] || { echo "usage: OUT=DIR $0" >&2; exit 2; }
POOL=2000000
source "$(dirname "$0")/gpu.sh"
trap 'save; stop s0 s1 s2 s3' EXIT

for n in 0 1 2 3; do serve "s$n" $((32000 + 100 * n)) --cuda-graph-max-bs-decode 128; done
ready s0 s1 s2 s3 || exit
for again in 1 2; do
  for n in 0 1 2 3; do bench "small-$n-$again" "s$n" calibrate --conc 128 --calibrate-for 30; done
done
slow s0 '{"front_us": 3000}'
bench small-0-front s0 calibrate --conc 128 --calibrate-for 30
