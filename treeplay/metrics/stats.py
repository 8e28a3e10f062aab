"""This module computes the summary statistics that a result gives for any quantity."""

from typing import Any, TypeVar

import numpy as np
from msgspec import Struct

from treeplay.metrics.table import Floats
from treeplay.store.codes import Code, Notice
from treeplay.store.result import Stats

Part = TypeVar("Part", bound=Struct)

NO_SAMPLES = Notice(Code.NO_SAMPLES, "no request gave a value for this figure")
NONE_FINISHED = Notice(Code.NO_SAMPLES, "no request finished")


def unknown(part: type[Part], why: Notice, **known: Any) -> Part:
    """Return a part of the result whose figures are null for this reason, except those given."""
    fields: dict[str, Any] = dict.fromkeys(part.__struct_fields__)
    return part(**(fields | known | {"reason_code": why.code, "reason": why.text}))


def describe(values: Floats, why_none: Notice = NO_SAMPLES) -> Stats:
    """Summarize the values that are not NaN. If there are none, give `why_none` as the reason."""
    values = values[~np.isnan(values)]
    if not len(values):
        return unknown(Stats, why_none, count=0)
    p50, p75, p90, p95, p99 = np.percentile(values, (50, 75, 90, 95, 99)).tolist()
    return Stats(
        mean=float(values.mean()),
        p50=p50,
        p75=p75,
        p90=p90,
        p95=p95,
        p99=p99,
        max=float(values.max()),
        std=float(values.std()),
        count=len(values),
    )


def ratio(part: float | None, whole: float | None) -> float | None:
    """Divide, or return None if either value is unknown or the divisor is 0."""
    return float(part / whole) if part is not None and whole else None
