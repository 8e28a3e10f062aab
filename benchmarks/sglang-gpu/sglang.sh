#!/usr/bin/env bash
# SGLang in the foreground, on 127.0.0.1:PORT. Source gpu.sh first. Extra flags override those below.
port=$1 store=$WORK/servers/$1.store
shift
rm -f "$store"
# Loopback only: a file rendezvous replaces torch's TCP store, which listens on every interface.
export SGLANG_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=lo
export SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE=file://$store
export PYTHONPATH=$WORK/shim:$PYTHONPATH SGLANG_CACHE_DIR=$WORK/cache
export SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK=1 SGLANG_IS_FLASHINFER_AVAILABLE=0 SGLANG_ENABLE_JIT_DEEPGEMM=0
export SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND=python SGLANG_FORCE_FUSED_OP_BACKEND=torch TORCHDYNAMO_DISABLE=1 OMP_NUM_THREADS=1
exec python3 -P -m sglang.launch_server \
  --model-path "$WORK/model" --served-model-name dummy --load-format dummy \
  --host 127.0.0.1 --port "$port" --nccl-port $((port + 50)) \
  --attention-backend triton --sampling-backend pytorch --grammar-backend none \
  --cuda-graph-backend-prefill disabled --cuda-graph-max-bs-decode 256 --max-running-requests 256 \
  --mem-fraction-static 0.9 --max-total-tokens "$POOL" --chunked-prefill-size 16384 \
  --sleep-on-idle --enable-metrics --enable-cache-report "$@"
