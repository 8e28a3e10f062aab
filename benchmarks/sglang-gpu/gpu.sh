# Source this on the GPU machine. It unpacks the kit and defines:
#   serve NAME PORT [flags]   start SGLang in the background, unless NAME is already up
#   ready NAME...             wait until each answers
#   slow NAME JSON            inject a slowdown (shim/patches.py); '{}' removes it
#   bench RUN NAME [words]    run treeplay against NAME, with its log and NVML as diagnostics
#   stop NAME...              end servers, by process group
#   save                      put the runs and all server logs in $OUT/results.tar.gz
KIT=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
WORK=${WORK:-${TMPDIR:-/tmp}/sglang-gpu}
RESULTS=$WORK/results
POOL=${POOL:-16000000}  # tokens; 1 KiB each

rm -rf "$RESULTS"
mkdir -p "$WORK/servers" "$RESULTS"
[ -d "$WORK/site" ] || tar -C "$WORK" -xzf "$KIT/deps.tar.gz"
tar -C "$WORK" -xzf "$KIT/treeplay.tar.gz"
cp -r "$KIT/shim" "$WORK/"
cp -rT "$WORK/tokenizer" "$WORK/model"
cp "$KIT/${CONFIG:-config.json}" "$WORK/model/config.json"

export WORK POOL PYTHONPATH=$WORK/site PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1 NO_PROXY=127.0.0.1 no_proxy=127.0.0.1
unset PYTHONDONTWRITEBYTECODE  # without cached bytecode a launch takes twice as long

say() { echo "[${SECONDS}s] $*" | tee -a "$RESULTS/timeline.txt"; }
url() { echo "http://127.0.0.1:$(cat "$WORK/servers/$1.port")"; }
alive() { kill -0 "$(cat "$WORK/servers/$1.pid" 2>/dev/null)" 2>/dev/null; }
slow() { echo "$2" > "$WORK/servers/$1.new" && mv "$WORK/servers/$1.new" "$WORK/servers/$1.slow"; }

serve() {
  local name=$1 port=$2 at=$WORK/servers/$1
  shift 2
  alive "$name" && return
  echo "$port" > "$at.port"
  slow "$name" '{}'
  say "serve $name $*"
  SLOW_FILE=$at.slow setsid bash "$KIT/sglang.sh" "$port" "$@" > "$at.log" 2>&1 < /dev/null &
  echo $! > "$at.pid"
  disown
}

ready() {
  local name status=0 limit=$((SECONDS + ${READY_S:-180}))
  for name; do
    until grep -q 'ready to roll' "$WORK/servers/$name.log"; do
      if ! alive "$name" || [ $SECONDS -gt $limit ]; then
        say "$name did not start"
        tail -n 25 "$WORK/servers/$name.log" | cut -c 1-220
        status=1
        continue 2
      fi
      sleep 0.5
    done
    say "$name is ready"
  done
  return $status
}

bench() {
  local run=$RESULTS/$1 name=$2
  shift 2
  alive "$name" || { say "skipped ${run##*/}: $name is down"; return 1; }
  say "bench ${run##*/} on $name: $*"
  timeout "${BENCH_S:-240}" python3 "$WORK/bench.py" "$@" --url "$(url "$name")" --out "$run" \
    --gpu-metrics nvml --server-log "$WORK/servers/$name.log" > "$run.out" 2> "$run.err"
  say "exit $?"
  cat "$run.out"
  save
}

stop() {
  local name
  for name; do
    alive "$name" && kill -KILL -- "-$(cat "$WORK/servers/$name.pid")"
    rm -f "$WORK/servers/$name.pid"
  done
}

save() {
  mkdir -p "$RESULTS/logs"
  find "$WORK/servers" -name '*.log' -exec cp {} "$RESULTS/logs/" \;
  tar -C "$RESULTS" -czf "$WORK/results.tar.gz" . && cp "$WORK/results.tar.gz" "$OUT/"
}
