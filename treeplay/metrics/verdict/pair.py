"""Two runs of one workload, with the requests that both measured side by side.

A faster server gets further through the traces, so only equal requests can be compared.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import orjson

from treeplay.errors import InputError
from treeplay.metrics.collection import Point
from treeplay.metrics.table import Floats, Table
from treeplay.metrics.verdict.estimate import Groups, spans
from treeplay.store.folder import MANIFEST, REQUESTS, STATE, RunFolder

_MOST_TREE_GROUPS = 256


class Run:
    def __init__(self, point: Point) -> None:
        assert point.result
        self.path, self.result = point.path, point.result

    @cached_property
    def table(self) -> Table | None:
        has_records = all((self.path / name).is_file() for name in (MANIFEST, STATE, REQUESTS))
        return Table(RunFolder(self.path)) if has_records else None

    def figure(self, key: str) -> Any:
        return look_up(self.result, key)


def look_up(result: Any, key: str) -> Any:
    """By a dotted key. None if any part of it is absent."""
    for part in key.split("."):
        result = result.get(part) if isinstance(result, dict) else None
    return result


class Pair:
    def __init__(self, base: Run, new: Run) -> None:
        self.runs = base, new
        self.tables = [base.table, new.table] if base.table and new.table else []
        self.count = 0
        if self.tables:
            rows = [np.flatnonzero(table.measured) for table in self.tables]
            names = [
                (table["play"].astype(np.int64) << 32 | table["request"])[measured]
                for table, measured in zip(self.tables, rows, strict=True)
            ]
            _, in_base, in_new = np.intersect1d(names[0], names[1], return_indices=True)
            self._rows = rows[0][in_base], rows[1][in_new]
            self.count = len(in_base)
            self._check_requests()

    def __getitem__(self, column: str) -> Floats:
        return self.values(lambda table: table[column])

    def values(self, column: Callable[[Table], Floats]) -> Floats:
        """`[run, pair]`, where run 0 is the baseline."""
        sides = zip(self.tables, self._rows, strict=True)
        return np.array([column(table)[rows] for table, rows in sides], np.float64)

    def select(self, *columns: Floats) -> tuple[list[Floats], list[Groups]]:
        """Keep the pairs for which both runs know every column, and group them two ways."""
        known = np.isfinite(columns).all(axis=(0, 1))
        trees = np.unique(self["play"][0, known], return_inverse=True)[1] % _MOST_TREE_GROUPS
        return [each[:, known] for each in columns], [trees, spans(self["sent_ns"][0, known])]

    def _check_requests(self) -> None:
        prompts = self["asked_prompt_tokens"] * ~self["real_text"].any(axis=0)  # else estimates
        for what, sizes in (("prompt", prompts), ("output", self["asked_output_tokens"])):
            if len(unequal := np.flatnonzero(sizes[0] != sizes[1])):
                first = unequal[0]
                limits = [run.figure("workload.max_context") for run in self.runs]
                why = "; the context limit is {} against {}: give both one --max-context"
                raise InputError(
                    f"{self.runs[0].path} and {self.runs[1].path} are different workloads: "
                    f"request {self['request'][0, first]:.0f} of play {self['play'][0, first]:.0f} "
                    f"asks for {sizes[0, first]:.0f} {what} tokens against {sizes[1, first]:.0f}"
                    + (why.format(*limits) if limits[0] != limits[1] else "")
                )


def check_comparable(base: Point, new: Point) -> None:
    both = f"{base.path} and {new.path}"
    if look_up(base.result, "simulated") != look_up(new.result, "simulated"):
        raise InputError(f"{both} cannot be compared: one is simulated and the other is real")
    before, after = (look_up(point.result, "workload.parts") or {} for point in (base, new))
    # A setting that only one version of treeplay knows is no difference until it is used.
    differences = [
        f"{'the content of ' * (key in ('trace', 'corpus'))}--{key.replace('_', '-')} is "
        f"{orjson.dumps(before.get(key)).decode()} against {orjson.dumps(after.get(key)).decode()}"
        for key in before | after
        if before.get(key) != after.get(key) and (before.get(key) or after.get(key))
    ]
    if len(differences) > 1 and look_up(base.result, "workload.format") == "generated":
        differences = [each for each in differences if "--trace" not in each]  # it follows the rest
    if differences:
        raise InputError(
            f"{both} are different workloads: {'; '.join(differences)}; run both with the same"
        )
