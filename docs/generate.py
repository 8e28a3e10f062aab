"""Write the reference pages and schemas from the code: python docs/generate.py"""

import argparse
import ast
import importlib
import inspect
import json
import pkgutil
import re
from collections.abc import Iterator
from itertools import groupby, takewhile
from pathlib import Path

import msgspec

from treeplay import store
from treeplay.cli.commands import COMMANDS, DEFAULT_COMMAND
from treeplay.cli.commands.run import MAIN_FLAGS_TITLE
from treeplay.cli.main import load_command
from treeplay.cli.parser import Parser
from treeplay.experiments.options import OPTIONS
from treeplay.option import options_of
from treeplay.settings import Settings
from treeplay.store.comparison import Comparison, History
from treeplay.store.experiment import AbTest, Bisection, Tuning
from treeplay.store.manifest import SCHEMA_VERSION, Manifest
from treeplay.store.plan import Plan
from treeplay.store.record import Record
from treeplay.store.result import Result

DOCS = Path(__file__).parent
ROOTS = {
    Result: "`result.json`",
    Manifest: "`run.json`",
    Record: "A line of `requests.jsonl`",
    Comparison: "The JSON of `compare`",
    History: "The JSON of `history`",
    AbTest: "The JSON of `ab`",
    Bisection: "The JSON of `bisect`",
    Tuning: "The JSON of `tune`",
    Plan: "The JSON of `plan`",
}
WITH_SCHEMA = (Result, Manifest, Comparison, History)
CONVENTIONS = (
    "What is unknown is null, and a `reason` beside it says why. Every reason and warning has a "
    "code beside its text; scripts should read the code, as the text may change. Hit rates and "
    "shares are fractions from 0 to 1. Later releases may add keys and codes."
)
FLAGS_OPENING = """\
# Flags

`python docs/generate.py` writes this page from the commands' own help.

- A `DURATION` is a number of seconds, or is written as `500ms`, `10m`, `5mins` or `1h30m`. `1:30`
  and `1h30` are refused, since they lack a unit.
- A count (`N` or `TOKENS`) may be written as `256k` or `1.5M`, where `k` is 1,000.
- A `FRACTION` is written as `0.02` or `2%`.
- A flag marked † is part of the workload. `compare` refuses runs that differ in such a flag, except
  for `--conc` and `--rate`, which identify the point.
"""
JSON_OPENING = f"""\
# JSON

`python docs/generate.py` writes this page from the types in `treeplay/store/`. In Python, each key
is an attribute of the same name. [Results](results.md) has the formulas.

{CONVENTIONS}

A type that ends in `?` may be null. A key in brackets is left out while it has no value. Times in
`_ns` count from the start of the run, which is `origin_unix` in `run.json`.
"""


def parser_of(command: str) -> Parser:
    return load_command(command).build_parser()


def table(headings: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    lines = []
    for row in (headings, ("---",) * len(headings), *rows):
        cells = [cell.replace("|", "&#124;") for cell in row]
        lines.append(f"| {' | '.join(cells)} |\n")
    return "".join(lines)


def flag_row(action: argparse.Action, is_marked: bool) -> tuple[str, str]:
    value = "" if action.nargs == 0 else action.metavar or action.dest.upper()
    if action.nargs == "?":
        value = f"[{value}]"
    usage = f"{', '.join(action.option_strings)} {value}".strip()
    return f"`{usage}`{' †' if is_marked else ''}", action.help % vars(action)


def flag_sections(parser: Parser) -> dict[str, list[argparse.Action]]:
    """Return the arguments of each section of a command's help, without --help itself."""
    positionals, ungrouped, *groups = parser._action_groups
    sections = {"argument": positionals._group_actions + ungrouped._group_actions}
    sections |= {group.title: group._group_actions for group in groups}
    return {
        title: [action for action in actions if action.dest != "help"]
        for title, actions in sections.items()
    }


def command_section(command: str) -> Iterator[str]:
    parser = parser_of(command)
    yield f"## {parser.prog}\n\n{parser.description}\n\n```text\n{parser.epilog}\n```\n"
    is_run = command == DEFAULT_COMMAND
    extends_run = not is_run and parser.options.keys() >= OPTIONS.keys()
    if extends_run:
        yield "It takes all [the flags of a run](#treeplay) as well as these.\n"
    for title, actions in flag_sections(parser).items():
        rows = []
        for action in actions:
            run_option = OPTIONS.get(action.dest)
            if extends_run and run_option and title != MAIN_FLAGS_TITLE:
                continue
            rows.append(flag_row(action, bool(is_run and run_option and run_option.is_workload)))
        if rows:
            yield table((title, "meaning"), rows)


def flags_page() -> Iterator[str]:
    yield FLAGS_OPENING
    for command in (DEFAULT_COMMAND, *COMMANDS):
        yield from command_section(command)


def comments_of(kind: type) -> dict[str, str]:
    """Return, for each field, the comment lines above it and the comment at the end of its line."""
    source = inspect.getsource(kind)
    lines = source.splitlines()
    comments = {}
    for field in ast.parse(source).body[0].body:
        if isinstance(field, ast.AnnAssign):
            before = (line.strip() for line in reversed(lines[: field.lineno - 1]))
            above = list(takewhile(lambda line: line.startswith("#"), before))[::-1]
            beside = lines[field.end_lineno - 1].encode()[field.end_col_offset :].decode()
            comments[field.target.id] = " ".join(
                text.strip("# ") for text in [*above, beside]
            ).strip()
    return comments


def stored_types() -> dict[str, type]:
    names = (module.name for module in pkgutil.iter_modules(store.__path__, "treeplay.store."))
    modules = map(importlib.import_module, names)
    return {name: kind for module in modules for name, kind in vars(module).items()}


def descriptions_of(kind: type) -> dict[str, str]:
    if kind is Settings:
        return {name: option.help for name, option in options_of(Settings).items()}
    descriptions = {}
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("treeplay."):
            descriptions |= comments_of(base)
    return descriptions


def definitions_of(root: type) -> dict[str, dict]:
    """Return msgspec's schema of each type under the root, with a description for each field."""
    definitions = msgspec.json.schema(root)["$defs"]
    types = stored_types()
    for name, definition in definitions.items():
        if "enum" in definition:
            continue
        for key, text in descriptions_of(types[name]).items():
            if text:
                definition["properties"][key]["description"] = text
    return definitions


def schema_file(root: type) -> str:
    definitions = definitions_of(root)
    top = definitions.pop(root.__name__)
    top["properties"]["schema_version"] |= {"minimum": 1, "maximum": SCHEMA_VERSION}
    about = f"{ROOTS[root]}, as treeplay writes it. {CONVENTIONS} results.md has the formulas."
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", "description": about}
    # `schema` comes first for the order of the keys, and again so that its values win.
    return json.dumps(schema | top | schema | {"$defs": definitions}, indent=2) + "\n"


def type_text(schema: dict) -> str:
    match schema:
        case {"$ref": "#/$defs/Settings"}:
            return "[flags](flags.md#treeplay)"
        case {"$ref": reference}:
            name = reference.rpartition("/")[2]
            return f"[{name}](#{name.lower()})"
        case {"anyOf": choices}:
            known = [choice for choice in choices if choice != {"type": "null"}]
            return " or ".join(map(type_text, known)) + ("?" if known != choices else "")
        case {"enum": values}:
            return " / ".join(f"`{value}`" for value in values)
        case {"prefixItems": items}:
            return f"({', '.join(map(type_text, items))})"
        case {"items": item}:
            return f"list({type_text(item)})"
        case {"additionalProperties": value}:
            return f"map({type_text(value)})"
    return schema.get("type", "any")


def keys_table(kind: type, definition: dict) -> str:
    """Return a table of a type's keys. Adjacent keys with one type and meaning share a row."""
    rows = []
    for key, schema in definition["properties"].items():
        may_be_absent = kind.__struct_config__.omit_defaults and key not in definition["required"]
        shown = f"[`{key}`]" if may_be_absent else f"`{key}`"
        rows.append((shown, type_text(schema), schema.get("description", "")))
    groups = groupby(rows, key=lambda row: row[1:])
    merged = [(", ".join(row[0] for row in group), *rest) for rest, group in groups]
    return table(("key", "type", "meaning"), merged)


def values_table(kind: type) -> str:
    """Return a table of an enumeration's values, grouped under the comments in its source."""
    rows = []
    for group in inspect.getsource(kind).split("\n\n"):
        if names := re.findall(r"(\w+) = auto", group):
            values = ", ".join(f"`{kind[name]}`" for name in names)
            rows.append((values, " ".join(re.findall(r"# (.*)", group))))
    return table(("values", "meaning"), rows)


def json_page() -> Iterator[str]:
    yield JSON_OPENING
    types = stored_types()
    shown = {"Settings"}  # docs/flags.md describes these.
    for root, title in ROOTS.items():
        yield f"## {title}\n"
        if root in WITH_SCHEMA:
            yield "Schema: [{0}.schema.json]({0}.schema.json).\n".format(root.__name__.lower())
        for name, definition in definitions_of(root).items():
            if name not in shown:
                shown.add(name)
                if name != root.__name__:
                    yield f"### {name}\n"
                if "description" in definition:
                    yield f"{definition['description']}\n"
                is_enum = "enum" in definition
                yield values_table(types[name]) if is_enum else keys_table(types[name], definition)


def generated() -> dict[str, str]:
    """Return the text of each generated file, by its name."""
    pages = {"flags.md": "\n".join(flags_page()), "json.md": "\n".join(json_page())}
    return pages | {f"{k.__name__.lower()}.schema.json": schema_file(k) for k in WITH_SCHEMA}


if __name__ == "__main__":
    for name, text in generated().items():
        (DOCS / name).write_text(text, encoding="utf-8")
