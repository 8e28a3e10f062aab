"""This module wraps a report's content in a complete page.

The page is one file that fetches nothing, and its security policy lets only its own scripts run.
Plotly is embedded compressed, so the page needs a browser from 2024 or later. Plotly takes 1.5 to
1.9 s to start, even in an empty page, and it is 62 MB of the install.
"""

import gzip
from base64 import b64encode
from collections.abc import Iterable
from functools import cache
from hashlib import sha256
from importlib.metadata import distribution
from pathlib import Path

import htpy as h
from markupsafe import Markup

from treeplay import __version__
from treeplay.reports.html.markup import badge

_SCRIPTS = ("chart.js", "lines.js", "timeline.js", "page.js")
_CREDIT = "Charts by plotly.js, copyright Plotly, Inc. (MIT License)."


def page(title: str, badges: Iterable[str | None], subtitle: h.Node, *body: h.Node) -> bytes:
    """Return the whole page, with its styles, its scripts and Plotly embedded."""
    folder = Path(__file__).parent
    script = "".join((folder / name).read_text("utf-8") for name in _SCRIPTS)
    plotly, plotly_digest = _plotly()
    # Plotly writes inline styles, so those must be allowed. They cannot fetch anything either.
    policy = (
        f"default-src 'none'; script-src {_digest(script.encode())} {plotly_digest}; "
        "style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'"
    )
    head = h.head[
        h.meta(charset="utf-8"),
        h.meta(name="viewport", content="width=device-width,initial-scale=1"),
        h.meta(http_equiv="Content-Security-Policy", content=policy),
        h.title[f"{title} · treeplay"],
        h.style[Markup((folder / "report.css").read_text("utf-8"))],
    ]
    header = h.header[h.h1[title, map(badge, badges)], h.p(".caption")[subtitle]]
    main = h.main[header, body, h.footer[f"Written by treeplay {__version__}. {_CREDIT}"]]
    floating = (
        h.div("#tip", role="status", hidden=True),
        h.button("#reset", hidden=True)["Reset zoom"],
    )
    scripts = h.div("#plotly")[plotly], h.script[Markup(script)]
    return str(h.html(lang="en")[head, h.body[main, floating, scripts]]).encode(errors="replace")


def embed_compressed(content: bytes) -> h.Element:
    """Return an element that holds the content, gzipped and in base64, for page.js to unpack."""
    # Higher compression levels take three times as long, and save only a seventh of the size.
    return h.script(type="text/plain")[b64encode(gzip.compress(content, 1, mtime=0)).decode()]


@cache
def _plotly() -> tuple[h.Element, str]:
    """Return Plotly's script and its digest. Reading the file avoids a slow import of plotly."""
    path = distribution("plotly").locate_file("plotly/package_data/plotly.min.js")
    script = Path(str(path)).read_bytes()
    return embed_compressed(script), _digest(script)


def _digest(script: bytes) -> str:
    return f"'sha256-{b64encode(sha256(script).digest()).decode()}'"
