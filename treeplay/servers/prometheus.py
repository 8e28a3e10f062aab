"""Reads chosen series from a page in Prometheus's text format.

Most of a page is histogram buckets. One pattern finds the wanted lines, so the rest costs little.
"""

import functools
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_LABEL = re.compile(r'\b(\w+)\s*=\s*"((?:[^"\\]|\\.)*)"')
_ESCAPE = re.compile(r"\\(.)")


class Series(NamedTuple):
    name: str
    labels: dict[str, str]  # shared between readings: do not change it
    value: float


def read_series(page: str, names: frozenset[str]) -> Iterator[Series]:
    """The series of these names that have a finite value."""
    for name, labels, number in _lines(names).findall("\n" + page):
        try:
            value = float(number)
        except ValueError:
            continue
        if math.isfinite(value):
            # sglang-router's /engine_metrics writes sglang_ for sglang:.
            yield Series(name.replace("sglang_", "sglang:", 1), _labels(labels), value)


@functools.cache
def _lines(names: frozenset[str]) -> re.Pattern[str]:
    # Grouped by prefix, so that a line's prefix is compared once rather than once a name.
    by_prefix: dict[str, list[str]] = {}
    for name in sorted(names):
        prefix, _, rest = name.partition(":")
        by_prefix.setdefault(prefix, []).append(rest)
    choices = "|".join(f"{prefix}[:_](?:{'|'.join(rest)})" for prefix, rest in by_prefix.items())
    return re.compile(rf"\n({choices})(?:[ \t]*\{{(.{{0,8192}})\}}[ \t]*|[ \t]+)(\S+)")


@functools.lru_cache(maxsize=8192)
def _labels(text: str) -> dict[str, str]:
    return {
        name: _ESCAPE.sub(lambda escape: "\n" if escape[1] == "n" else escape[1], value)
        for name, value in _LABEL.findall(text)
    }
