"""Export a run as the files that InferenceX reads. docs/results.md describes them.

The export has two parts. `aiperf_artifacts/` holds the files that the AgentX harness would have
written. `aggregate.json` is what InferenceX's `process_agentic_result` makes of those files, by
InferenceX's formulas, so its throughput differs from treeplay's own `output_tok_s`.

The harness's logs, Parquet files, raw requests, GPU telemetry and time slices of the requests are
not written. Each module lists the other differences in its own part.
"""
