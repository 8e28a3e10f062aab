"""Test the values of flags that could be read in two ways, and how --help shows defaults."""

from argparse import ArgumentTypeError

import pytest

from treeplay import values
from treeplay.option import Option, options_of
from treeplay.replay import provenance
from treeplay.servers.redaction.secrets import Secrets
from treeplay.settings import Settings, VerdictOptions

OPTIONS = options_of(Settings) | options_of(VerdictOptions)
LIMITS = [name for name in OPTIONS if name.endswith("_threshold") or name == "max_failed"]


@pytest.mark.parametrize("name", LIMITS)
def test_a_bare_one_is_not_taken_for_a_hundred_percent(name):
    for bare in ("1", 1, 1.0):
        with pytest.raises(ArgumentTypeError, match="add a % sign"):
            OPTIONS[name].read(bare)
    assert [OPTIONS[name].read(each) for each in ("1%", 0.02, "100%")] == [0.01, 0.02, 1]


def test_the_saved_command_spells_a_share_so_that_it_is_taken_again():
    assert "--max-failed=100%" in provenance.manifest(Settings(max_failed=1.0), Secrets()).command


@pytest.mark.parametrize(
    ("default", "parse", "text", "shown"),
    [
        (300.0, values.positive(values.duration), "a limit", "a limit (default: 300 s)"),
        (0.02, values.small_share, "a limit", "a limit (default: 2%)"),
        (0, values.count, "a limit", "a limit (default: 0)"),
        (None, values.count, "a limit", "a limit"),
        (1, values.count, "a limit (default: one)", "a limit (default: one)"),
    ],
)
def test_help_states_a_default_once_and_with_its_unit(default, parse, text, shown):
    assert Option("group", text, default, parse).help_with_default == shown
