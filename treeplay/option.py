"""Declare each option once, as a field of a dataclass.

The command line, config files, Python keywords and docs/flags.md are all derived from those
fields. Each source is parsed into a `ParsedOptions` mapping, which `build` turns into the typed
dataclasses that the rest of the program uses.
"""

import dataclasses
import difflib
import inspect
import json
import shlex
from argparse import ArgumentTypeError
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from datetime import date, time, timedelta
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from treeplay import values
from treeplay.errors import InputError

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Default = TypeVar("Default")
Declared = TypeVar("Declared", bound="DataclassInstance")
# This maps an option's name to its parsed value. An option that was not given is absent.
ParsedOptions = dict[str, Any]
# A "toggle" also has --no-NAME. "append" and "extend" may repeat, and "once" may not.
Action = Literal["store", "once", "append", "extend", "switch", "toggle"]

# These flags of other load generators are answered with the treeplay flag that does their job.
_OTHER_TOOLS = {
    "--max-concurrency": "--conc",
    "--num-prompts": "--requests",
    "--request-count": "--requests",
    "--request-rate": "--rate",
    "--base-url": "--url",
    "--host": "--url",
    "--port": "--url",
    "--input-file": "--trace",
    "--dataset-path": "--trace",
    "--random-input-len": "--isl",
    "--random-output-len": "--osl",
    "--output-file": "--out",
    "--artifact-dir": "--out",
    "--goodput": "--slo",
    "--server-metrics": "--metrics-url",
    "--server-metrics-url": "--metrics-url",
    "--server-metrics-urls": "--metrics-url",
    "--prometheus-url": "--metrics-url",
    "--server-url": "--url",
    "--api-base": "--url",
    "--extra-inputs": "--extra-body",
    "--benchmark-duration": "--duration",
    "--random-seed": "--seed",
    "-o": "--out",
    "--serve-cmd": "--serve",
    "--stop": "--serve-stop",
    "--stop-command": "--serve-stop",
}
_PATH_METAVARS = ("PATH", "FILE", "DIR")
_SHARE_PARSERS = (values.fraction, values.small_share, values.large_share)


@dataclass(frozen=True)
class Option:
    group: str
    help: str
    default: Any
    parse: Callable[[str], Any] | None = None  # None for a switch
    metavar: str = ""
    name: str = ""  # the name of the dataclass field
    kind: Action = "store"
    is_workload: bool = False  # Runs that differ in this option cannot be compared.
    choices: Collection[str] = ()
    bare: object = None  # the value when the flag is given without one
    pair_sign: str | None = None  # If set, a table is accepted, and this joins each key and value.
    is_command: bool = False  # If true, a list is taken as the words of one shell command.
    has_lists: bool = False  # If true, the values in the option's table may be lists.

    @property
    def flag(self) -> str:
        return flag_of(self.name)

    @property
    def help_with_default(self) -> str:
        """Return the help text with the default value, unless the text already states it."""
        is_switch = self.parse is None
        if is_switch or self.default in (None, "", (), {}) or "default:" in self.help:
            return self.help
        return f"{self.help} (default: {self._default_text()})"

    def with_choices(self, choices: Collection[str]) -> "Option":
        return dataclasses.replace(self, choices=choices, metavar=f"{{{','.join(choices)}}}")

    def read_text(self, text: str) -> Any:
        """Parse a value as it is written on the command line."""
        if self.choices and text not in self.choices:
            known = ", ".join(map(repr, self.choices))
            raise ArgumentTypeError(f"invalid choice: {text!r} (choose from {known})")
        # A path may hold any bytes, and `key_value` escapes those that are not UTF-8.
        if self.metavar not in _PATH_METAVARS and self.parse is not values.key_value:
            values.utf8(text)
        return (self.parse or str)(text)

    def read(self, value: object) -> Any:
        """Parse a TOML or Python value, or return None if it means that none was given.

        The value is first turned into command-line text, so that all sources share one parser.
        """
        if hasattr(value, "tolist"):  # a numpy or pandas value
            value = value.tolist()
        if value is None or (value is False and self.kind != "toggle"):
            return None
        if self.parse is None:
            if not isinstance(value, bool):
                raise ArgumentTypeError("write true or false")
            return value
        if value is True:
            if self.bare is None:
                raise ArgumentTypeError("it is not a switch; give it a value")
            return self.bare
        texts = self._as_texts(value)
        if self.kind == "append":
            return list(map(self.read_text, texts)) or None
        if self.kind == "extend":
            return [item for text in texts for item in self.read_text(text)] or None
        if self.kind == "once" and len(texts) > 1:
            raise ArgumentTypeError("name one file, or a folder of them")
        if self.is_command and not isinstance(value, str):
            return self.read_text(shlex.join(texts))
        return self.read_text(",".join(texts))

    def _as_texts(self, value: object) -> list[str]:
        if isinstance(value, Mapping):
            return self._table_texts(value)
        if isinstance(value, Iterable) and not isinstance(value, str | bytes):
            return list(map(_scalar_text, value))
        return [_scalar_text(value)]

    def _table_texts(self, table: Mapping[object, object]) -> list[str]:
        if self.metavar == "JSON":
            return [json.dumps(table, default=_json_value)]
        if self.pair_sign is None:
            raise ArgumentTypeError("write a value, not a table")
        if any(self.pair_sign in str(name) for name in table):
            raise ArgumentTypeError(f"a name cannot hold {self.pair_sign!r}")
        as_text = _list_text if self.has_lists else _scalar_text
        return [
            f"{name}{self.pair_sign}{as_text(item)}"
            for name, item in table.items()
            if item is not None
        ]

    def _default_text(self) -> str:
        if isinstance(self.default, tuple):
            return ", ".join(map(str, self.default))
        if not isinstance(self.default, int | float):
            return str(self.default)
        parse = inspect.unwrap(self.parse or str)  # `values.positive` wraps another parser
        if parse in _SHARE_PARSERS:
            return f"{100 * self.default:g}%"
        unit = " s" if parse is values.duration else ""
        return f"{self.default:,.10g}{unit}"


@dataclass(frozen=True)
class Group:
    """A group is one heading of --help. Its methods declare the options under that heading."""

    title: str

    def option(
        self, default: Default, parse: Callable[[str], Any], metavar: str, help: str, **more: Any
    ) -> Default:
        return _field(Option(self.title, help, default, parse, metavar, **more))  # type: ignore[no-any-return]

    def fingerprinted(
        self, default: Default, parse: Callable[[str], Any], metavar: str, help: str, **more: Any
    ) -> Default:
        """Declare an option that changes what is sent, and so is in the workload's fingerprint."""
        return self.option(default, parse, metavar, help, is_workload=True, **more)

    def switch(self, help: str, kind: Action = "switch", **more: Any) -> bool:
        return _field(Option(self.title, help, False, kind=kind, **more))  # type: ignore[no-any-return]


def _field(option: Option) -> Any:
    if option.default == {}:
        return dataclasses.field(default_factory=dict, metadata={Option: option})
    return dataclasses.field(default=option.default, metadata={Option: option})


def options_of(*classes: type[Any]) -> dict[str, Option]:
    """Return the options that the dataclasses declare, by name."""
    return {
        field.name: dataclasses.replace(field.metadata[Option], name=field.name)
        for declaring_class in classes
        for field in dataclasses.fields(declaring_class)
        if field.metadata
    }


def build(kind: type[Declared], parsed: ParsedOptions) -> Declared:
    """Build the dataclass from the parsed options that it declares, and ignore the others."""
    arguments = {}
    for name, option in options_of(kind).items():
        if name in parsed:
            is_collection = isinstance(option.default, dict | tuple)
            arguments[name] = type(option.default)(parsed[name]) if is_collection else parsed[name]
    return kind(**arguments)


def copy_fields(target: Declared, source: Declared, names: Collection[str]) -> Declared:
    """Return `target` with the named fields taken from `source`. Other names are ignored."""
    copied = [field.name for field in dataclasses.fields(target) if field.name in names]
    return dataclasses.replace(target, **{name: getattr(source, name) for name in copied})


def read_values(
    options: Mapping[str, Option], raw: Mapping[str, object], hint: str = ""
) -> ParsedOptions:
    """Parse a config file's table or a call's keywords. `hint` follows an unknown key's error."""
    parsed = {}
    for key, value in raw.items():
        name = key.lstrip("-").replace("-", "_")
        if name not in options and isinstance(value, bool):
            negated = options.get(name.removeprefix("no_"))
            if negated and negated.kind == "toggle":
                # `no_x = true` turns x off, and `no_x = false` leaves it unset.
                name = negated.name
                value = False if value else None
        if name not in options:
            raise InputError(f"{key}: no such flag{_unknown_key_hint(name, value, options)}{hint}")
        try:
            parsed[name] = options[name].read(value)
        except ArgumentTypeError as error:
            raise InputError(f"{key}: {error}") from None
    return {name: value for name, value in parsed.items() if value is not None}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def suggestion(flag: str, known: Collection[str]) -> str:
    """Return a hint to append to the error about an unknown flag, or "" if there is none."""
    if _OTHER_TOOLS.get(flag) in known:
        return f"; did you mean {_OTHER_TOOLS[flag]}?"
    matches = (
        difflib.get_close_matches(flag, known, n=1, cutoff=0.75)
        or [name for name in known if len(name) > 4 and flag.startswith(name)]
        or difflib.get_close_matches(flag, known, n=1)
    )
    return f"; did you mean {matches[0]}?" if matches else ""


def _unknown_key_hint(name: str, value: object, options: Mapping[str, Option]) -> str:
    if hint := suggestion(flag_of(name), list(map(flag_of, options))):
        return hint.replace("--", "").replace("-", "_")
    return "; write flags at the top, in no section" if isinstance(value, dict) else ""


def _scalar_text(value: object) -> str:
    if isinstance(value, dict | list | tuple):
        raise ArgumentTypeError("it nests too deep; put quotes around a name that has a dot")
    if isinstance(value, timedelta):
        return f"{value.total_seconds():f}s"
    return str(value).lower() if isinstance(value, bool) else str(value)


def _list_text(items: object) -> str:
    """Join a list as --vary takes it. Each item stays one value, and a table becomes JSON."""
    if isinstance(items, Mapping):
        raise ArgumentTypeError("write a list; put quotes around a name that has a dot")
    if isinstance(items, str) or not isinstance(items, Iterable):
        return _scalar_text(items)
    texts = []
    for item in items:
        if item is None:
            texts.append("")
        elif isinstance(item, dict | list):
            texts.append(json.dumps(item, default=_json_value))
        else:
            texts.append(_scalar_text(item))
    if not texts:
        raise ArgumentTypeError("a list is empty; give it values")
    return ",".join(map(values.escape_vary_value, texts))


def _json_value(value: Any) -> object:
    """Convert a numpy number or array, a path, or a TOML date into a type that JSON has."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, PurePath | date | time):
        return str(value)
    raise ArgumentTypeError(f"JSON has no {type(value).__name__}")
