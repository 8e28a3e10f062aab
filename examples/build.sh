#!/bin/sh
# A stand-in for nightly builds, for the guide. Day 5 does not start, and day 7 brings a slowdown.
[ "$DAY" = 5 ] && { echo "ImportError: no module named kernels"; exit 1; }
[ "$DAY" -ge 7 ] && slower="--step-ms 10.5 --server-flag fused_moe=false"
exec treeplay sim --port "$PORT" --step-ms 10 --server-flag fused_moe=true $slower
