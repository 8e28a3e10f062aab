"""Pick the command, and turn bad input into one message and exit code 2."""

import difflib
import importlib
import os
import signal
import sys
from typing import Protocol, cast

from treeplay import traces
from treeplay.cli.commands import COMMANDS, DEFAULT_COMMAND
from treeplay.cli.parser import Parser
from treeplay.cli.terminal import screen
from treeplay.errors import InputError

_EXPERIMENTS = ("ab", "bisect", "tune")


class Command(Protocol):
    def build_parser(self) -> Parser: ...

    def main(self, argv: list[str]) -> int:
        """Run the command on the arguments that follow its name, and return the exit code."""


def load_command(name: str) -> Command:
    if name in _EXPERIMENTS:
        from treeplay.cli.commands.experiment import EXPERIMENT_COMMANDS

        return EXPERIMENT_COMMANDS[name]
    return cast(Command, importlib.import_module(f"treeplay.cli.commands.{name}"))


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    screen.open_closed_streams()
    traces.shows_downloads = True
    try:
        name, arguments = _split_command(argv)
        return load_command(name).main(arguments)
    except InputError as error:
        screen.note(f"treeplay: {error}")
        return 2
    except ModuleNotFoundError as error:  # A clone can be run before it has been installed.
        screen.note(
            f"treeplay: {error.name} is not installed; in treeplay's folder, run: pip install ."
        )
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
    """Return the command's name and the arguments that follow it."""
    if not argv or argv[0].startswith("-"):
        return DEFAULT_COMMAND, argv
    word = argv[0]
    if word in COMMANDS:
        return word, argv[1:]
    if word == DEFAULT_COMMAND:
        remedy = "a run needs none, as in treeplay --trace FILE"
    elif similar := difflib.get_close_matches(word, COMMANDS, n=1):
        remedy = f"did you mean {similar[0]}?"
    else:
        remedy = f"to replay it, use --trace {word}"
    raise InputError(f"{word} is not a command; {remedy}")
