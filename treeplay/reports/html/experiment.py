"""The page of `ab`, `bisect` or `tune`. It belongs in the folder that holds the runs."""

from collections.abc import Sequence

import htpy as h

from treeplay.reports import experiment as rows
from treeplay.reports.html.charts import Axis, Line, chart
from treeplay.reports.html.comparison import compared, lead_of
from treeplay.reports.html.markup import badge, grid, href, notices, section
from treeplay.reports.html.page import page
from treeplay.store.evidence import LAUNCH_LOG
from treeplay.store.experiment import AbTest, Bisection, Candidate, Experiment, ServerStart, Tuning
from treeplay.store.folder import REPORT
from treeplay.verdict.constants import CONFIDENCE

_DOTS = "Each dot is a start, against the first that ran, and opens its run."


def experiment_page(found: Experiment) -> bytes:
    word: str | None
    if isinstance(found, AbTest):
        title, word, body = "A/B test", found.verdict, [_sides(found), _comparison(found)]
    elif isinstance(found, Bisection):
        title, word = "Bisection", "found" if found.first_bad is not None else "not_found"
        body = [_builds(found), _comparison(found)]
    else:
        assert isinstance(found, Tuning)
        title, word = "Tuning", "confirmed" if found.confirmed else "not_confirmed"
        body = [_frontier(found), _dropped(found)]
    badges = [
        word,
        None if found.finished else "unfinished",
        "simulated" if found.simulated else None,
    ]
    top = lead_of(found.lead), notices("warn", found.notes)
    return page(title, badges, found.folder, top, body, _starts(found))


def _link(path: str) -> str:
    return href(f"{path}/{REPORT}")


def _dots(name: str, starts: Sequence[tuple[int, ServerStart]], colour: str) -> Line:
    xs, ys = [at for at, _ in starts], [start.change for _, start in starts]
    return Line(name, xs, ys, "markers", colour, links=[_link(start.path) for _, start in starts])


def _sides(found: AbTest) -> h.Node:
    starts = list(enumerate(found.starts))
    lines = [
        _dots(value or "none", [s for s in starts if s[1].labels.get(found.name) == value], colour)
        for value, colour in {found.base: "muted", found.new: "c0"}.items()
    ]
    x = Axis(names=[f"start {at + 1}" for at, _ in starts])
    return chart(rows.metric_of(found)[0], _DOTS, lines, x, Axis("change"))


def _builds(found: Bisection) -> h.Node:
    values, lines = [build.value for build in found.builds], []
    for standing, colour in (("good", "good"), ("bad", "bad"), ("undecided", "muted")):
        own = [build.value for build in found.builds if build.standing == standing]
        starts = [s for s in found.starts if s.labels.get(found.name) in own]
        lines.append(
            _dots(standing, [(values.index(s.labels[found.name]), s) for s in starts], colour)
        )
    marks = (
        [] if found.first_bad is None else [(values.index(found.first_bad), "first bad", "warn")]
    )
    drawn = chart(rows.metric_of(found)[0], _DOTS, lines, Axis(names=values), Axis("change"), marks)
    heads, *cells = rows.build_rows(found)
    table = grid(heads, [[row[0], badge(row[1]), *row[2:]] for row in cells], words=[1])
    return drawn if found.metric else None, section("Builds", table)


def _comparison(found: AbTest | Bisection) -> h.Node:
    if not (point := found.comparison) or not (point.metrics or point.changes):
        return None
    small_print = notices("plain", [rows.THRESHOLDS.format(limits=found.thresholds)])
    return section([point.name, badge(point.verdict)], compared(point, CONFIDENCE), small_print)


def _frontier(found: Tuning) -> h.Node:
    def line(name: str, some: Sequence[Candidate], colour: str, is_named: bool = False) -> Line:
        xs = [each.interactivity_p90_tok_s for each in some]
        ys = [each.output_tok_s_per_gpu if found.per_gpu else each.output_tok_s for each in some]
        links = [_link(each.runs[-1]) for each in some]
        names = [
            ", ".join(filter(None, [rows.labels_text(e.labels), rows.load_text(e)])) for e in some
        ]
        return Line(
            name,
            xs,
            ys,
            "markers",
            colour,
            links=links,
            tips=names,
            labels=names if is_named else None,
        )

    tried = [each for each in found.dropped if each.runs]
    met = [each for each in tried if each.slo_met is not False]
    edge = line("frontier", found.frontier, "muted")
    lines = [
        Line(edge.name, edge.x, edge.y, "lines", edge.colour),
        line("missed the SLO", [each for each in tried if each.slo_met is False], "bad"),
        line("screened", [each for each in met if each.is_short], "c1"),
        line("in full", [each for each in met if not each.is_short], "c0"),
        line("best", [found.best] if found.best else [], "good", is_named=True),
    ]
    aid = f"Up and to the right is better. A dot opens its run. {rows.SHORT}"
    y = Axis("Output tok/s per GPU" if found.per_gpu else "Output tok/s")
    return chart("Frontier", aid, lines, Axis("Tok/s per user p90"), y), _table(
        found, found.frontier
    )


def _dropped(found: Tuning) -> h.Node:
    return (
        section("Dropped", _table(found, found.dropped, has_reasons=True))
        if found.dropped
        else None
    )


def _table(found: Tuning, some: Sequence[Candidate], has_reasons: bool = False) -> h.Node:
    heads, *cells = rows.candidate_rows(some, found.per_gpu)
    body = []
    for each, (name, *rest) in zip(some, cells, strict=True):
        first = h.a(href=_link(each.runs[-1]))[name] if each.runs else name
        body.append([first, *rest, *([each.reason] if has_reasons else [])])
    return grid([*heads, *(["why"] if has_reasons else [])], body, words=[len(heads)])


def _starts(found: Experiment) -> h.Node:
    heads, *cells = rows.start_rows(found)
    body = []
    for start, (name, *figures, state) in zip(found.starts, cells, strict=True):
        log = h.a(href=href(f"{start.path}/{LAUNCH_LOG}"))["log"]
        body.append([h.a(href=_link(start.path))[name], *figures, badge(state), log, start.reason])
    last = len(heads) + 1
    return section("Starts", grid([*heads, "", ""], body, words=[1, last - 2, last]))
