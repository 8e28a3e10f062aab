"""These helpers write run folders by hand, with a measurement window from 10 s to 20 s."""

import gzip
import html
import json
import re
from base64 import b64decode

from tests.metrics.runs import begin_run
from treeplay.metrics.summary import summarize
from treeplay.metrics.table import Table
from treeplay.reports.html.run import run_page
from treeplay.store.folder import RunFolder
from treeplay.store.record import NS_PER_MS, NS_PER_S, Record
from treeplay.store.state import State, Window


def record(play=0, sent_s=11, ttft_ms=100, **fields):
    """Return the record of a request that decodes for one second."""
    sent_ns = round(sent_s * NS_PER_S)
    first_ns = sent_ns + ttft_ms * NS_PER_MS
    last_ns = first_ns + NS_PER_S
    values = {
        **{"lane": 0, "trace": f"trace-{play}", "request": 0, "agent": 0, "chunks": 2},
        **{"due_ns": sent_ns, "sent_ns": sent_ns, "first_token_ns": first_ns},
        **{"last_token_ns": last_ns, "ended_ns": last_ns, "arrivals": [(last_ns, 1)]},
        **{"prompt_tokens": 1000, "asked_prompt_tokens": 1000, "cached_tokens": 640},
        **{"ideal_tokens": 900, "ready_tokens": 900},
        **{"output_tokens": 50, "asked_output_tokens": 50},
    }
    return Record(play=play, **values | fields)


def finished(**fields):
    window = Window(10 * NS_PER_S, 20 * NS_PER_S, True, 1)
    return State("complete", 21 * NS_PER_S, window, **fields)


def write_run(path, records, state=None, facts=None, **flags):
    writer = begin_run(path, facts, **flags)
    for each in records:
        writer.add_record(each)
    writer.close(state or finished())
    return path


def page_of(path):
    folder = RunFolder(path)
    table = Table(folder)
    return run_page(folder, table, summarize(folder, table))


def unpacked(page):
    """Return the data of each chart, followed by Plotly's script."""
    texts = re.findall(rb'<script type="text/plain">([^<]*)</script>', page)
    return [gzip.decompress(b64decode(text)) for text in texts]


def charts_of(page):
    return [json.loads(text) for text in unpacked(page)[:-1]]


def text_of(page):
    main = page.decode().partition("<main>")[2].partition("</main>")[0]
    return html.unescape(re.sub(r"(<script[^<]*|<[^>]*>|\s)+", " ", main))
