"""Reads chosen series from a page in Prometheus's text format.

Most of a page is histogram buckets. One pattern finds the wanted lines, so the rest costs little.
"""

import functools
import math
import re
from collections.abc import Iterator

from treeplay.store.sample import RawSeries

_LABEL = re.compile(r'\b(\w+)\s*=\s*"((?:[^"\\]|\\.)*)"')
_ESCAPE = re.compile(r"\\(.)")


def read_series(page: str, names: frozenset[str]) -> Iterator[RawSeries]:
    """The series of these names that have a finite value."""
    lines, spellings = _lines(names)
    for name, labels, number in lines.findall("\n" + page):
        try:
            value = float(number)
        except ValueError:
            continue
        if math.isfinite(value):
            yield RawSeries(spellings.get(name, name), _labels(labels), value)


@functools.cache
def _lines(names: frozenset[str]) -> tuple[re.Pattern[str], dict[str, str]]:
    """The pattern, and the names by how a router spells them: with _ for the colon."""
    # Grouped by prefix, so that a line's prefix is compared once rather than once a name.
    by_prefix: dict[str, list[str]] = {}
    for name in sorted(names):
        prefix, rest = re.split("[:_]", name, maxsplit=1)
        by_prefix.setdefault(prefix, []).append(rest)
    choices = "|".join(f"{prefix}[:_](?:{'|'.join(rest)})" for prefix, rest in by_prefix.items())
    pattern = re.compile(rf"\n({choices})(?:[ \t]*\{{(.{{0,8192}})\}}[ \t]*|[ \t]+)(\S+)")
    return pattern, {name.replace(":", "_"): name for name in names}


@functools.lru_cache(maxsize=8192)
def _labels(text: str) -> dict[str, str]:
    return {
        name: _ESCAPE.sub(lambda escape: "\n" if escape[1] == "n" else escape[1], value)
        for name, value in _LABEL.findall(text)
    }
