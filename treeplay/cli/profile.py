"""`treeplay profile`: the AgentX harness's command line, so that InferenceX can call treeplay."""

import contextlib
import os
from pathlib import Path

from treeplay.cli import screen
from treeplay.cli.harness.flags import add_flags, refuse_known_flags
from treeplay.cli.parser import Parser
from treeplay.errors import InputError

_DESCRIPTION = """\
Take the flags and AIPERF_* variables of the AgentX harness, and write its files.
One that would change the load and cannot be honoured is refused."""

_EXAMPLES = """\
  treeplay profile --scenario agentx --url http://localhost:8888 --concurrency 64 \\
      --public-dataset semianalysis_cc_traces_weka_062126 --artifact-dir results/aiperf_artifacts

exit codes: 0 valid, 1 invalid, 2 bad input or no server, 128 + the signal if interrupted"""


def build_parser() -> Parser:
    parser = Parser("treeplay profile", _DESCRIPTION, _EXAMPLES)
    parser.usage = "treeplay profile [the harness's flags]"
    add_flags(parser)
    return parser


def main(argv: list[str]) -> int:
    refuse_known_flags(argv)
    flags = vars(build_parser().parse(argv))

    # Only now, so that --help is quick.
    from treeplay.cli.harness import leniency
    from treeplay.cli.harness.artifacts import ArtifactFolder
    from treeplay.cli.harness.translate import in_harness_words, translate
    from treeplay.cli.harness.variables import HarnessVariables
    from treeplay.cli.live import choose_view
    from treeplay.cli.signals import SignalInterrupt
    from treeplay.experiments.options import Options
    from treeplay.experiments.runner import perform
    from treeplay.replay.interrupt import Interrupted

    variables = HarnessVariables(os.environ)
    given, asked = translate(flags, variables)
    if not variables.uses_proxy:
        leniency.go_direct(given)
    leniency.drop_unusable_tokenizer(given, screen.note)
    for flag in flags.get("unwritten", ()):
        screen.note(f"treeplay: the output of {flag} is not made")

    path = Path(flags.get("output_artifact_dir", "artifacts")).expanduser()
    artifacts = ArtifactFolder(path, asked, screen.note)
    artifacts.prepare()
    view = choose_view(as_json=False)
    interrupt = SignalInterrupt(view.close)
    try:
        with contextlib.closing(view), contextlib.suppress(Interrupted):
            perform(Options(given | {"out": str(artifacts.run)}), view, interrupt)
    except InputError as error:
        if not interrupt.is_set:
            raise InputError(in_harness_words(str(error))) from None
        screen.note(f"treeplay: {error}")
    finally:
        is_valid = artifacts.finish()
    return 128 + interrupt.signal if interrupt.is_set else int(not is_valid)
