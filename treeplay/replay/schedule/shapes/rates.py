"""These open loops start `--rate` plays a second on average, and differ in their gaps."""

from collections.abc import Callable
from functools import partial
from random import Random

from treeplay.replay.schedule.shapes.open_loop import GapFunction, OpenLoop
from treeplay.replay.schedule.shapes.shape import LoadShape
from treeplay.settings import Settings


def _shape_at_rate(name: str, gap_s: Callable[[Settings, float, Random], float]) -> LoadShape:
    def make_gap_function(settings: Settings) -> GapFunction:
        rate = settings.rate or 0
        random = Random(f"arrivals:{settings.seed}")
        return lambda *_: gap_s(settings, rate, random)

    def describe(settings: Settings) -> str:
        return f"{settings.rate:g} sessions/s"

    return LoadShape(
        name, partial(OpenLoop, make_gap_function), describe, is_open=True, needs_rate=True
    )


def _bursty_gap_s(settings: Settings, rate: float, random: Random) -> float:
    return random.gammavariate(settings.burstiness, 1 / (rate * settings.burstiness))


CONSTANT = _shape_at_rate("constant", lambda _, rate, random: 1 / rate)
POISSON = _shape_at_rate("poisson", lambda _, rate, random: random.gammavariate(1.0, 1 / rate))
BURSTY = _shape_at_rate("bursty", _bursty_gap_s)
