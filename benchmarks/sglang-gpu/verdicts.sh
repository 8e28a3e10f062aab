#!/usr/bin/env bash
# Launch the large model twice, with a plain run and a slowed one on each. It takes 9 minutes.
# benchmarks/verdict.py scores such runs.
[ $# -eq 1 ] && [ -d "${OUT:-}" ] || { echo "usage: OUT=DIR $0 ROUND" >&2; exit 2; }
CONFIG=config-large.json POOL=400000
source "$(dirname "$0")/gpu.sh"
a=$1a b=$1b
python3 "$KIT/energy_counter.py" > "$RESULTS/energy-$1.csv" &
meter=$!
trap 'kill "$meter"; save; stop "$a" "$b"' EXIT

# The model prefills 16,000 tokens a second, so its sessions are short.
LOAD=(--workload agentic --max-context 8k --time-scale 0.05 --conc 32 --duration 30 --grace 5 --calibrate)
figure() { python3 -c "import json; c = json.load(open('$RESULTS/$1/calibration.json')); print($2)"; }

serve "$a" 32000 --cuda-graph-max-bs-decode 64
serve "$b" 32100 --cuda-graph-max-bs-decode 64
ready "$a" "$b" || exit
bench "same-$a" "$a" "${LOAD[@]}"
bench "same-$b" "$b" "${LOAD[@]}"
slow "$a" "$(figure "same-$a" "json.dumps({'decode_us': 15 * c['steps'][1]['step_ms']})")"
bench "steps-$a" "$a" "${LOAD[@]}"
slow "$b" "$(figure "same-$b" "json.dumps({'prefill_us': 1e8 / c['prefills'][1]['tok_s']})")"
bench "prefill-$b" "$b" "${LOAD[@]}"
