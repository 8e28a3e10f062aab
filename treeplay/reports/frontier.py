"""This module describes the chart of throughput against tok/s per user, for a page or an image.

Each configuration has a curve through its loads. In a comparison it has two of one colour, of which
the baseline's is dashed.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, Self

from treeplay.metrics.frontier import load_of
from treeplay.metrics.sweep import Sweep
from treeplay.reports.sizing import slo_sentence
from treeplay.reports.text import first_few, load_text
from treeplay.store.comparison import Comparison
from treeplay.store.frontier import OperatingPoint

Tokens = Literal["output", "total"]
X_TITLE = "Tok/s per user p90"
_MAX_UNDRAWN = 3


@dataclass
class Curve:
    name: str
    points: list[OperatingPoint]
    colour: int  # the index of its configuration
    is_baseline: bool = False

    def __post_init__(self) -> None:
        given = sorted(self.points, key=load_of)
        self.points = [point for point in given if point.user_tok_s and point.output_tok_s]
        self.undrawn = [point for point in given if point not in self.points]


@dataclass
class Frontier:
    curves: list[Curve]
    is_simulated: bool

    def __post_init__(self) -> None:
        self._undrawn = [
            _joined([curve.name, load_text(point.conc, point.rate)])
            for curve in self.curves
            for point in curve.undrawn
        ]
        self.curves = [curve for curve in self.curves if curve.points]
        self.points = [point for curve in self.curves for point in curve.points]
        self.is_per_gpu = all(point.gpus for point in self.points)

    @classmethod
    def of_configs(cls, configs: dict[str, list[OperatingPoint]], is_simulated: bool) -> Self:
        curves = [Curve(name, points, i) for i, (name, points) in enumerate(configs.items())]
        return cls(curves, is_simulated)

    @classmethod
    def of_sweep(cls, sweep: Sweep) -> Self:
        is_simulated = any(run.result.simulated for run in sweep.runs)
        return cls.of_configs(sweep.points_by_config, is_simulated)

    @classmethod
    def of_comparison(cls, report: Comparison) -> Self:
        curves, sides = [], report.side_names or ("base", "new")
        for index, config in enumerate(dict.fromkeys(point.config for point in report.points)):
            points = [point for point in report.points if point.config == config]
            before = [point.base_figures for point in points if point.base_figures]
            after = [point.new_figures for point in points if point.new_figures]
            base_name, new_name = (_joined([config, side]) for side in sides)
            curves += [Curve(base_name, before, index, True), Curve(new_name, after, index)]
        return cls(curves, report.simulated)

    def y_title(self, tokens: Tokens) -> str:
        title = "Output tok/s" if tokens == "output" else "Input and output tok/s"
        return f"{title} per GPU" if self.is_per_gpu else title

    def y_of(self, point: OperatingPoint, tokens: Tokens) -> float | None:
        tok_s = point.output_tok_s if tokens == "output" else point.total_tok_s
        return tok_s and tok_s / (point.gpus if self.is_per_gpu and point.gpus else 1)

    @property
    def misses(self) -> list[OperatingPoint]:
        return [point for point in self.points if point.slo_met is False]

    @property
    def slo_speeds(self) -> list[float]:
        """Return the SLO's limits on the x axis. A limit on any other figure has no line."""
        speeds = set()
        for point in self.points:
            speeds.add(point.slo.get("tok_s_user_p90"))
            if tpot_ms := point.slo.get("tpot_p90_ms"):
                speeds.add(1000 / tpot_ms)
        return sorted(filter(None, speeds))

    def dot_labels(self, curve: Curve) -> list[str]:
        """Return each dot's load. A baseline's dot has none if its new dot has it."""
        new_curves = (c for c in self.curves if c.colour == curve.colour and not c.is_baseline)
        labelled = {load_of(point) for other in new_curves for point in other.points}
        return [
            "" if curve.is_baseline and load_of(point) in labelled else _dot_label(point)
            for point in curve.points
        ]

    def captions(self, tokens: Tokens) -> list[str]:
        """Return how to read the chart, the SLO if there is one, and what the chart lacks."""
        load = "load" if any(point.rate for point in self.points) else "concurrent sessions"
        reading = f"Up and to the right is better. The numbers give the {load}."
        if tokens == "total":
            reading += " Input includes cached tokens."
        captions = [reading, slo_sentence(point.slo for point in self.points)]
        if names := "; ".join(first_few(self._undrawn, _MAX_UNDRAWN)):
            captions.append(f"Not drawn, as there is no valid run: {names}.")
        return list(filter(None, captions))


def _dot_label(point: OperatingPoint) -> str:
    return _joined([f"{point.rate:g}/s" if point.rate else "", str(point.conc or "")])


def _joined(parts: Iterable[str]) -> str:
    return ", ".join(filter(None, parts))
