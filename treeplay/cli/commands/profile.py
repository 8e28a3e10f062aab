"""`treeplay profile` takes the AgentX harness's command line, so that InferenceX can call it.

An invalid or interrupted run still writes the harness's files, marked as such.
"""

import contextlib
import os
from pathlib import Path

from treeplay.cli.harness.flags import add_flags, refuse_unsupported_flags
from treeplay.cli.parser import Parser
from treeplay.cli.terminal import screen
from treeplay.errors import InputError

_USAGE = "treeplay profile [the harness's flags]"
_DESCRIPTION = """\
Run from the flags and AIPERF_* variables of the AgentX harness, and write the harness's files.
A flag or variable that would change the load in a way that treeplay does not support is refused."""
_EXAMPLES = """\
  treeplay profile --scenario agentx --url http://localhost:8888 --concurrency 64 \\
      --public-dataset semianalysis_cc_traces_weka_062126 --artifact-dir results/aiperf_artifacts

variables:
  AIPERF_HTTP_X_SESSION_ID_FROM_CORRELATION_ID, and the like for SMG_ROUTING_KEY and
    DYNAMO_SESSION_ID, send the routing key in that header too.
  AIPERF_SERVER_METRICS_COLLECTION_INTERVAL sets the seconds between scrapes.
  AIPERF_HTTP_TRUST_ENV turns on the environment's proxy, which is otherwise ignored.
  AIPERF_REQUIRED_SERVER_METRIC_PREFIX keeps every series under "metrics". Without it, in
    InferenceX's pipeline, series that it has no adapter for go under "other_metrics".

exit codes: 0 valid, 1 invalid, 2 bad input or no server, 128 + the signal if interrupted"""


def build_parser() -> Parser:
    parser = Parser("treeplay profile", _DESCRIPTION, _EXAMPLES, _USAGE)
    add_flags(parser)
    return parser


def main(argv: list[str]) -> int:
    refuse_unsupported_flags(argv)
    flags = vars(build_parser().parse(argv))

    from treeplay.cli.harness import compatibility
    from treeplay.cli.harness.artifacts import ArtifactFolder
    from treeplay.cli.harness.translate import translate, with_harness_flags
    from treeplay.cli.harness.variables import HarnessVariables
    from treeplay.cli.terminal.progress import choose_view
    from treeplay.cli.terminal.signals import SignalInterrupt
    from treeplay.experiments.execution.runner import execute
    from treeplay.experiments.options import Options
    from treeplay.replay.interrupt import Interrupted

    variables = HarnessVariables(os.environ)
    given, export_options = translate(flags, variables)
    if not variables.uses_proxy:
        compatibility.bypass_proxy(given)
    compatibility.drop_unusable_tokenizer(given, screen.note)
    for flag in flags.get("unwritten", ()):
        screen.note(f"treeplay: {flag} is accepted, but its output is not written")

    path = Path(flags.get("output_artifact_dir", "artifacts")).expanduser()
    artifacts = ArtifactFolder(path, export_options, screen.note)
    artifacts.prepare()
    view = choose_view(as_json=False)
    interrupt = SignalInterrupt(view.close)
    try:
        with contextlib.closing(view), contextlib.suppress(Interrupted):
            execute(Options(given | {"out": str(artifacts.run)}), view, interrupt)
    except InputError as error:
        if not interrupt.is_set:
            raise InputError(with_harness_flags(str(error))) from None
        screen.note(f"treeplay: {error}")
    finally:
        is_valid = artifacts.finish()
    if interrupt.is_set:
        return 128 + interrupt.signal
    return 0 if is_valid else 1
