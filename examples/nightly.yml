# A nightly benchmark. Copy it to .github/workflows/ and set the values under `env`.
# It needs a runner of your own that has GPUs, Docker and treeplay[nvml], and keeps $NIGHTS between jobs.
name: nightly benchmark

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency: nightly-benchmark

jobs:
  benchmark:
    runs-on: [self-hosted, linux]
    timeout-minutes: 240
    env:
      IMAGE: lmsysorg/sglang:latest
      MODEL: Qwen/Qwen3-8B
      TRACE: /data/agentic.jsonl
      NIGHTS: /data/nights
      EVALUATE: /data/evaluate.sh # your own, which gets the server's URL; or drop --after below
    steps:
      - name: Start the server
        run: |
          # The folder is made first, so that a night whose server never starts counts as failed.
          tonight=$NIGHTS/$(date -u +%Y-%m-%d-%H%M)
          mkdir -p "$tonight"
          echo "TONIGHT=$tonight" >> "$GITHUB_ENV"
          # SGLang profiles only for the holder of its admin key, which treeplay sends as its API key.
          key=$(openssl rand -hex 16)
          echo "::add-mask::$key"
          echo "OPENAI_API_KEY=$key" >> "$GITHUB_ENV"
          mkdir -p "$RUNNER_TEMP/profiles"
          docker run --detach --pull always --name nightly-server --gpus all --ipc host \
            --publish 127.0.0.1:30000:30000 --volume "$RUNNER_TEMP/profiles:/profiles" "$IMAGE" \
            python3 -m sglang.launch_server --model-path "$MODEL" --host 0.0.0.0 \
            --enable-metrics --enable-cache-report --admin-api-key "$key"
          docker exec nightly-server env > "$RUNNER_TEMP/server.env"
          docker logs --follow nightly-server > "$RUNNER_TEMP/server.log" 2>&1 &

      # Exit code 1 is an invalid point, which the next step reports. Wrong answers make a point
      # invalid, and so does a failure of the evaluation in $EVALUATE.
      - name: Replay
        run: |
          treeplay --trace "$TRACE" --conc 8,32,128 --duration 20m --wait-ready 30m \
            --calibrate --gpu-metrics nvml --server-log "$RUNNER_TEMP/server.log" \
            --kernels --profile-dir "$RUNNER_TEMP/profiles:/profiles" \
            --check-answers --after "$EVALUATE {url}" \
            --label "image=$(docker inspect --format '{{.Image}}' nightly-server)" \
            --server-env "$RUNNER_TEMP/server.env" --out "$TONIGHT" || [ $? -eq 1 ]

      # This fails with 1 on a regression or a failed point, and with 3 if the night must be run
      # again. It stays red until the server is mended, or someone accepts the change:
      #   treeplay history /data/nights --accept NIGHT --reason "why"
      - name: Judge the night against the baseline
        if: ${{ !cancelled() }}
        run: treeplay history "$NIGHTS" --markdown "$GITHUB_STEP_SUMMARY" --out "$RUNNER_TEMP/verdict"

      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: verdict
          path: ${{ runner.temp }}/verdict

      - name: Stop the server
        if: always()
        run: docker rm --force nightly-server
