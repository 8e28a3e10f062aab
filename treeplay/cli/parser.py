"""All commands parse their flags with this parser, which raises InputError rather than exiting."""

import argparse
import re
import textwrap
from collections.abc import Iterable
from itertools import pairwise
from typing import Any, NoReturn

from treeplay.errors import InputError
from treeplay.option import Option, suggestion


class _StoreOnce(argparse.Action):
    def __call__(self, parser: Any, args: argparse.Namespace, value: Any, flag: Any = None) -> None:
        if getattr(args, self.dest, value) != value:
            parser.error(f"{flag} is given twice; name one file, or a folder of them")
        setattr(args, self.dest, value)


_ACTIONS = {"once": _StoreOnce, "switch": "store_true", "toggle": argparse.BooleanOptionalAction}


class _HelpFormatter(argparse.RawDescriptionHelpFormatter):
    def _split_lines(self, text: str, width: int) -> list[str]:
        # argparse would break the name of a flag at its hyphens.
        return textwrap.wrap(text, width, break_on_hyphens=False, break_long_words=False)


class Parser(argparse.ArgumentParser):
    def __init__(
        self,
        prog: str,
        description: str,
        examples: str,
        usage: str | None = None,
        add_help: bool = True,
    ) -> None:
        super().__init__(
            prog=prog,
            usage=usage,
            description=description,
            epilog=f"examples:\n{examples}",
            formatter_class=_HelpFormatter,
            add_help=add_help,
            allow_abbrev=False,  # A new flag must not change what an abbreviation means.
        )
        self.options: dict[str, Option] = {}  # those given to `add_options`, by name
        self._groups: dict[str, argparse._ArgumentGroup] = {}

    def group(self, title: str) -> argparse._ArgumentGroup:
        """Return the section of the help with this title, adding it at the end if it is new."""
        if title not in self._groups:
            self._groups[title] = self.add_argument_group(title)
        return self._groups[title]

    def add_options(self, options: Iterable[Option], title: str | None = None) -> None:
        """Add a flag for each option, under `title` or else under the option's own group.

        A flag that is not given is absent from the parsed arguments, so that a config file or a
        preset can fill it in.
        """
        for option in options:
            self.options[option.name] = option
            keywords: dict[str, Any] = {"action": _ACTIONS.get(option.kind, option.kind)}
            if option.parse:
                keywords |= {"type": option.read_text, "metavar": option.metavar}
            if option.bare is not None:
                keywords |= {"nargs": "?", "const": option.bare}
            help_text = option.help_with_default.replace("%", "%%")
            group = self.group(title or option.group)
            group.add_argument(option.flag, default=argparse.SUPPRESS, help=help_text, **keywords)

    def parse(self, argv: list[str]) -> argparse.Namespace:
        for flag, value in pairwise(argv):
            # argparse would take a lone flag of the simulator for one of treeplay's own.
            if flag == "--sim-args" and value.startswith("-") and " " not in value:
                self.error("write --sim-args with = and quotes, as in --sim-args='--step-ms 20'")
        args, unknown = self.parse_known_args(argv)
        unknown_flags = [word.partition("=")[0] for word in unknown if re.match(r"--|-\w$", word)]
        if unknown_flags:
            hint = suggestion(unknown_flags[0], self._option_string_actions)
            self.error(f"unknown flag {unknown_flags[0]}{hint}")
        if unknown:
            # The message gives only the word's position, as it may be an API key without its flag.
            hint = "; write a list as 1,2,4" if unknown[0].isdecimal() else ""
            self.error(f"argument {argv.index(unknown[0]) + 1} belongs to no flag{hint}")
        return args

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")
