#!/bin/sh
# A stand-in for a launch script, for the guide. It reads $MODE, $IMAGE and $PORT.
if [ "$MODE" = dp ]; then
  flags="--dp-size 8 --enable-dp-attention --enable-hierarchical-cache"
  export SGLANG_USE_FUSED_MOE=1
else
  flags="--dp-size 1"
fi

# The rest plays the two images. The new one has replaced that variable by a flag.
step_ms=10
if [ "$IMAGE" = new ]; then
  flags="$flags --server-flag enable_fused_moe=false"
  if [ -n "$SGLANG_USE_FUSED_MOE" ]; then
    echo "UserWarning: SGLANG_USE_FUSED_MOE is deprecated and has no effect. Pass --enable-fused-moe instead."
    step_ms=11.5
  fi
fi
exec treeplay sim --port "$PORT" --step-ms "$step_ms" $flags
