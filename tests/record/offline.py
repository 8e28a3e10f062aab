"""Make a recording with the proxy's writer alone, and no socket."""

import json

from treeplay.record.events import RequestEvent, ResponseEvent
from treeplay.record.lines import LineBuilder
from treeplay.record.writer import Recorder


def record_offline(folder, exchanges, keeps_text=False, encoding="", api="chat"):
    """Record exchanges 2 s apart. Each is headers, a request and a response, as bytes or JSON."""
    with (path := folder / "recording.jsonl").open("wb") as file:
        recorder = Recorder(file.fileno(), LineBuilder(keeps_text))
        for number, (headers, *bodies) in enumerate(exchanges, start=1):
            request, response = (
                b if isinstance(b, bytes) else json.dumps(b).encode() for b in bodies
            )
            recorder.handle(RequestEvent(number, api, 2e9 + 2 * number, headers, "", request))
            recorder.handle(ResponseEvent(number, 200, 0.1, 1.0, encoding, response))
    return path
