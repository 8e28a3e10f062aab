"""Open loops that start `--rate` plays a second, on average."""

from collections.abc import Callable
from functools import partial
from random import Random

from treeplay.replay.schedule.shapes.open_loop import Gap, OpenLoop
from treeplay.replay.schedule.shapes.shape import LoadShape
from treeplay.settings import Settings


def at_a_rate(name: str, gap_s: Callable[[Settings, float, Random], float]) -> LoadShape:
    def gaps(settings: Settings) -> Gap:
        rate, random = settings.rate or 0, Random(f"arrivals:{settings.seed}")
        return lambda *_: gap_s(settings, rate, random)

    def describe(settings: Settings) -> str:
        return f"{settings.rate:g} trees/s"

    return LoadShape(name, partial(OpenLoop, gaps), describe, is_open=True, needs_rate=True)


def _bursty(settings: Settings, rate: float, random: Random) -> float:
    return random.gammavariate(settings.burstiness, 1 / (rate * settings.burstiness))


CONSTANT = at_a_rate("constant", lambda _, rate, random: 1 / rate)
POISSON = at_a_rate("poisson", lambda _, rate, random: random.gammavariate(1.0, 1 / rate))
BURSTY = at_a_rate("bursty", _bursty)
