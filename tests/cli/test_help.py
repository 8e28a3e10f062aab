"""Test that each command's help is complete, and opens with what matters most."""

import argparse
import re

import pytest

from tests.support import in_process
from treeplay.cli.commands import COMMANDS, DEFAULT_COMMAND
from treeplay.cli.main import load_command

ALL_COMMANDS = [DEFAULT_COMMAND, *COMMANDS]


def help_of(command):
    return load_command(command).build_parser().format_help()


def listed_flags(text):
    """Return the first spelling of each flag in the help's left column, in order."""
    return re.findall(r"^  (--?[\w-]+)", text, re.MULTILINE)


def help_texts(parser):
    return {action: (action.help or "") % vars(action) for action in parser._actions}


@pytest.mark.parametrize("command", ALL_COMMANDS)
def test_every_flag_has_help_of_a_few_words(command):
    texts = help_texts(load_command(command).build_parser())
    explanations = {action.dest: text.partition("(default")[0] for action, text in texts.items()}
    assert [name for name, text in explanations.items() if len(text.split()) < 3] == []


@pytest.mark.parametrize("command", ALL_COMMANDS)
def test_every_flag_with_a_default_shows_it_once(command):
    parser = load_command(command).build_parser()
    wrong = []
    for action, text in help_texts(parser).items():
        option = parser.options.get(action.dest)
        default = option.default if option else action.default
        has_default = default and default != argparse.SUPPRESS and action.nargs != 0
        if has_default and text.count("(default: ") != 1:
            wrong.append(action.dest)
    assert wrong == []


@pytest.mark.parametrize("command", ALL_COMMANDS)
def test_no_flag_is_listed_twice(command):
    flags = listed_flags(help_of(command))
    assert len(flags) == len(set(flags))


def test_the_help_opens_with_the_main_flags_and_then_lists_the_commands():
    opening, _, rest = help_of(DEFAULT_COMMAND).partition("\nother commands")
    assert listed_flags(opening) == [
        *("--trace", "--workload", "--conc", "--duration", "--url", "--model"),
        *("--out", "--sim", "--slo", "--calibrate", "--config", "--json"),
    ]
    commands = rest.partition("\n\n")[0]
    assert re.findall(r"^  (\w+)", commands, re.MULTILINE) == list(COMMANDS)
    assert rest.index("\n  --isl") < rest.index("\nexamples:")


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("ab", "--serve --serve-stop --vary --budget --throughput-threshold"),
        ("bisect", "--serve --serve-stop --vary --budget --hunt"),
        ("tune", "--serve --serve-stop --vary --slo --conc --budget"),
        ("calibrate", "--conc --calibrate-for --trace"),
    ],
)
def test_a_command_that_takes_the_flags_of_a_run_opens_with_its_own(command, flags):
    assert " ".join(listed_flags(help_of(command))).startswith(flags)


def test_run_is_not_a_command():
    done = in_process("run", "--trace", "agents.jsonl")
    assert done.returncode == 2
    assert "run is not a command; a run needs none, as in treeplay --trace FILE" in done.stderr
