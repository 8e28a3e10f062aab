"""Read chosen series from a page in Prometheus's text format.

The Prometheus library is far too slow for a page that is scraped every second. Most of a page is
histogram buckets, so one regex finds the wanted lines, and the rest costs little.
"""

import functools
import math
import re
from collections.abc import Iterator

from treeplay.store.sample import RawSeries

_LABEL = re.compile(r'\b(\w+)\s*=\s*"((?:[^"\\]|\\.)*)"')
_ESCAPE = re.compile(r"\\(.)")


def read_series(page: str, names: frozenset[str]) -> Iterator[RawSeries]:
    """Yield the series that have one of these names and a finite value."""
    pattern, spellings = _line_pattern(names)
    for name, labels, number in pattern.findall("\n" + page):
        try:
            value = float(number)
        except ValueError:
            continue
        if math.isfinite(value):
            yield RawSeries(spellings.get(name, name), _parse_labels(labels), value)


@functools.cache
def _line_pattern(names: frozenset[str]) -> tuple[re.Pattern[str], dict[str, str]]:
    """Return the regex for these series, and a map from a router's spelling to each name.

    A router writes _ in place of the colon.
    """
    # The names are grouped by prefix, so that a line's prefix is compared once and not once for
    # each name.
    by_prefix: dict[str, list[str]] = {}
    for name in sorted(names):
        prefix, rest = re.split("[:_]", name, maxsplit=1)
        by_prefix.setdefault(prefix, []).append(rest)
    choices = "|".join(f"{prefix}[:_](?:{'|'.join(rest)})" for prefix, rest in by_prefix.items())
    pattern = re.compile(rf"\n({choices})(?:[ \t]*\{{(.{{0,8192}})\}}[ \t]*|[ \t]+)(\S+)")
    return pattern, {name.replace(":", "_"): name for name in names}


@functools.lru_cache(maxsize=8192)
def _parse_labels(text: str) -> dict[str, str]:
    return {
        name: _ESCAPE.sub(lambda escape: "\n" if escape[1] == "n" else escape[1], value)
        for name, value in _LABEL.findall(text)
    }
