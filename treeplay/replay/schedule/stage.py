"""This module defines the limits under which the scheduler sends during one part of a run."""

from dataclasses import dataclass

from treeplay.store.record import Phase


@dataclass(slots=True)
class Stage:
    """A stage is a stretch of a run with one set of sending limits. The warm-up may be several.

    It ends at the first limit that it reaches. A limit of None does not apply.
    """

    phase: Phase  # the label that its requests get in their records
    time_scale: float = 1.0  # the factor on recorded pauses
    one_token: bool = False  # whether each request asks for a single output token
    requests_left: int | None = None
    requests_per_lane: int | None = None
    until_ns: int | None = None
