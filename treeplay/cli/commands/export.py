"""`treeplay export` writes a run as the files that InferenceX reads."""

from pathlib import Path

from treeplay.cli.parser import Parser
from treeplay.cli.terminal import screen

_DESCRIPTION = """\
Write a run as InferenceX's aggregate JSON, and as the AgentX harness's own files.
Metadata such as hw and image is taken from the run's labels, then from InferenceX's
environment variables, then from the server's flags."""
_EXAMPLES = """\
  treeplay export runs/tonight
  RUNNER_TYPE=b200 PRECISION=fp4 treeplay export runs/tonight --out results

labels, and the variables that stand in for them:
  hw RUNNER_TYPE, image IMAGE, precision PRECISION, model MODEL, framework FRAMEWORK,
  infmax_model_prefix MODEL_PREFIX, recipe_fingerprint RECIPE_FINGERPRINT,
  spec_decoding SPEC_DECODING, tp TP, pp PP_SIZE, ep EP_SIZE, dcp_size DCP_SIZE,
  pcp_size PCP_SIZE, dp_attention DP_ATTENTION, kv_offloading KV_OFFLOADING,
  kv_offload_backend KV_OFFLOAD_BACKEND_METADATA, allocated_cpu_dram_gb TOTAL_CPU_DRAM_GB,
  disagg DISAGG, is_multinode IS_MULTINODE, router ROUTER_METADATA,
  kv_p2p_transfer KV_P2P_TRANSFER; and on several nodes prefill_tp PREFILL_TP,
  decode_num_workers DECODE_NUM_WORKERS and the like.
  Figures per GPU divide by the run's --gpus, else by TP x PP x PCP, else by the server's count.

files in aiperf_artifacts/:
  profile_export.jsonl               a row for each request
  profile_export_aiperf.json, .csv   the statistics, and submission_valid
  server_metrics_export.json, .csv   the server's metrics

exit codes: 0 written, 1 the run is invalid, 2 bad input"""


def build_parser() -> Parser:
    parser = Parser("treeplay export", _DESCRIPTION, _EXAMPLES)
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="a run, or a folder of runs such as a sweep")
    add(
        "--out",
        type=Path,
        metavar="DIR",
        help="the folder to write the files to, where none is overwritten (default: inferencex/ "
        "in each run's folder, where an earlier export is replaced)",
    )
    add("--allow-invalid", action="store_true", help="export an invalid run too, marked as invalid")
    return parser


def main(argv: list[str]) -> int:
    args = build_parser().parse(argv)

    from treeplay.reports.inferencex.files import export_all

    out = args.out.expanduser() if args.out else None
    all_valid = export_all(args.folder.expanduser(), screen.note, out, args.allow_invalid)
    return 0 if all_valid else 1
