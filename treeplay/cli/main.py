"""Pick the command, and turn bad input into one message and exit code 2."""

import difflib
import importlib
import os
import signal
import sys

from treeplay import traces
from treeplay.cli import screen
from treeplay.errors import InputError

# Each is a module of this package with `main(argv) -> int`, imported only when it is used.
COMMANDS = {
    "calibrate": "time the server's steps and prefill with the batch held still",
    "ab": "start the server with each of two values in turn: is the second worse?",
    "bisect": "find the first bad one among ordered builds",
    "tune": "find the combination and concurrency with the most output that meets an SLO",
    "report": "rebuild the result and report of a run, or assemble a folder of runs",
    "compare": "say whether NEW regressed against BASE, and why",
    "history": "show the trend over a folder of nights",
    "export": "write a run in the files that InferenceX reads",
    "profile": "take the AgentX harness's command line, so that InferenceX can call treeplay",
    "inspect": "check a trace and describe it",
    "record": "write what agents send to a server as a trace, through a proxy",
    "convert": "write any trace as Weka JSONL, with no text in it",
    "synth": "generate traces, from parameters or fitted to a corpus",
    "plan": "predict the prefix hit and the speed by cache size and concurrency",
    "sim": "serve the simulator",
}


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    screen.open_closed_streams()
    traces.shows_downloads = True
    try:
        command, rest = _split_command(argv)
        code: int = importlib.import_module(f"treeplay.cli.{command}").main(rest)
        return code
    except InputError as error:
        screen.note(f"treeplay: {error}")
        return 2
    except ModuleNotFoundError as error:  # as from a clone that has not been installed
        screen.note(f"treeplay: {error.name} is not installed; in treeplay's folder: pip install .")
        return 2
    except UnicodeEncodeError as error:
        screen.note(f"treeplay: {error.object[:200]} is not valid UTF-8; rename it")
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def _split_command(argv: list[str]) -> tuple[str, list[str]]:
    if not argv or argv[0].startswith("-"):
        return "run", argv
    if argv[0] in COMMANDS or argv[0] == "run":
        return argv[0], argv[1:]
    close = difflib.get_close_matches(argv[0], COMMANDS, n=1)
    remedy = f"did you mean {close[0]}?" if close else f"to replay it, use --trace {argv[0]}"
    raise InputError(f"{argv[0]} is not a command; {remedy}")
