"""The argument parser that all commands share."""

import argparse
import re
from collections.abc import Iterable
from typing import Any, NoReturn

from treeplay.errors import InputError
from treeplay.option import Option, suggestion


class _Once(argparse.Action):
    def __call__(self, parser: Any, args: argparse.Namespace, value: Any, flag: Any = None) -> None:
        if getattr(args, self.dest, value) != value:
            parser.error(f"{flag} is given twice; name one file, or a folder of them")
        setattr(args, self.dest, value)


_ACTIONS = {"once": _Once, "switch": "store_true", "toggle": argparse.BooleanOptionalAction}


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str, examples: str = "") -> None:
        super().__init__(
            prog=prog,
            description=description,
            epilog=examples and f"examples:\n{examples}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # a later flag must not change what an abbreviation means
        )
        self._groups: dict[str, argparse._ArgumentGroup] = {}

    def add_options(self, options: Iterable[Option], title: str | None = None) -> None:
        """One that is not given is absent, so that a file or a preset can fill it in."""
        for option in options:
            if (name := title or option.group) not in self._groups:
                self._groups[name] = self.add_argument_group(name)
            details: dict[str, Any] = {"action": _ACTIONS.get(option.kind, option.kind)}
            if option.parse:
                details |= {"type": option.read_text, "metavar": option.metavar}
            if option.bare is not None:
                details |= {"nargs": "?", "const": option.bare}
            words = option.explained.replace("%", "%%")
            add = self._groups[name].add_argument
            add(option.flag, default=argparse.SUPPRESS, help=words, **details)

    def parse(self, argv: list[str]) -> argparse.Namespace:
        args, unknown = self.parse_known_args(argv)
        flags = [word.partition("=")[0] for word in unknown if re.match(r"--|-\w$", word)]
        if flags:
            close = suggestion(flags[0], self._option_string_actions)
            self.error(f"unknown flag {flags[0]}{close}")
        if unknown:
            # The word itself is not repeated: it may be a key that lost its flag.
            hint = "; write a list as 1,2,4" if unknown[0].isdecimal() else ""
            self.error(f"argument {argv.index(unknown[0]) + 1} belongs to no flag{hint}")
        return args

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")
