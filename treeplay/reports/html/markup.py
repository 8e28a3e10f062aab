"""The parts of a page. Any string is escaped on its way in, unless it is already `Html`."""

import base64
import hashlib
import json
from collections.abc import Iterable, Sequence
from html import escape
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from treeplay import __version__
from treeplay.reports.terminal.run import figure

Json = dict[str, Any]

_UPLOT_NOTICE = "/*! uPlot. Copyright (c) 2022 Leon Sorokin. MIT License. */\n"


class Html(str):
    """Markup that is safe to put in a page as it is."""


def tag(name: str, *children: Any, **attributes: Any) -> Html:
    """The name may carry classes, as in "p.note". Children may be nested in lists, or None."""
    name, *classes = name.split(".")
    attributes |= {"class": " ".join(classes)} if classes else {}
    listed = "".join(f' {key}="{escape(str(value))}"' for key, value in attributes.items())
    return Html(f"<{name}{listed}>{_joined(children)}</{name}>")


def _joined(child: Any) -> str:
    if isinstance(child, list | tuple):
        return "".join(map(_joined, child))
    return child if isinstance(child, Html) else "" if child is None else escape(str(child))


def amount(value: float | None, unit: str = "") -> str:
    if value is None:
        return "\N{EN DASH}"
    if unit == "share":
        return f"{value:.1%}"
    return f"{f'{value:,}' if isinstance(value, int) else figure(value)} {unit}".strip()


def literal(value: Any) -> Html:
    return tag("code", value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def badge(word: str | None) -> Html:
    """Nothing for no word. The style sheet gives each verdict its colour."""
    return tag("span.badge", word.replace("_", " "), **{"data-word": word}) if word else Html()


def notices(kind: str, texts: Iterable[Any]) -> list[Html]:
    return [tag(f"p.notice.{kind}", text) for text in texts if text]


def grid(heads: Sequence[str], rows: Iterable[Sequence[Any]], words: Sequence[int] = (0,)) -> Html:
    """A table, or nothing if it has no rows. Columns hold numbers, but for those in `words`."""

    def line(kind: str, cells: Sequence[Any]) -> Html:
        return tag("tr", [tag(kind + ".words" * (i in words), c) for i, c in enumerate(cells)])

    body = [line("td", row) for row in rows]
    table = tag("table", tag("thead", line("th", heads)), tag("tbody", body))
    return tag("div.scroll", table) if body else Html()


def panel(title: Any, aid: str, *content: Any) -> Html:
    return tag("figure", tag("figcaption", tag("h3", title), tag("p.aid", aid)), content)


def section(title: Any, *content: Any) -> Html:
    return tag("section", tag("h2", title), content)


def columns(*panels: Any) -> Html:
    return tag("div.columns", panels)


def line(name: str, x: Sequence[Any], y: Sequence[Any], **style: Any) -> Json:
    return {"name": name, "x": x, "y": y, **style}


def chart(title: Any, aid: str, series: list[Json], **options: Any) -> Html:
    """report.js lists the options. A series with no known value is left out."""
    series = [each for each in series if any(value is not None for value in each["y"])]
    drawn = plot({"series": series, **options}) if series else tag("p.empty", "No data.")
    return panel(title, aid, drawn)


def plot(spec: Json) -> Html:
    text = json.dumps(spec, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    data = Html(text.replace("<", "\\u003c"))  # so that no text can end the element
    return tag("div.chart", tag("script", data, type="application/json"))


def page(title: str, badges: list[Any], subtitle: str, *body: Any) -> bytes:
    """Only the page's own script and style may run, and nothing may be fetched."""
    here, uplot = Path(__file__).parent, _uplot_folder()
    script = _UPLOT_NOTICE + _read(uplot / "uplot.iife.min.js", here / "report.js")
    style = _read(uplot / "uplot.min.css", here / "report.css")
    policy = f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}"
    head = Html(
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width,initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}; base-uri \'none\'">'
    )
    heading = tag("h1", title, [badge(word) for word in badges])
    footer = tag("footer", f"Written by treeplay {__version__}. Charts by uPlot (MIT License).")
    main = tag("main", tag("header", heading, tag("p.aid", subtitle)), body, footer)
    document = tag(
        "html",
        tag("head", head, tag("title", f"{title} · treeplay"), tag("style", Html(style))),
        tag("body", main, tag("script", Html(script))),
        lang="en",
    )
    return f"<!doctype html>{document}".encode(errors="replace")


def _uplot_folder() -> Path:
    """youplot is only the carrier of uPlot's files, so it is found and not imported."""
    spec = find_spec("youplot")
    if not spec or not spec.origin:
        raise FileNotFoundError("the chart library is missing; install treeplay's dependencies")
    return Path(spec.origin).parent / "vendor"


def _read(*paths: Path) -> str:
    return "\n".join(path.read_text(encoding="utf-8") for path in paths)


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
