"""Make a recording with the proxy's writer alone, and no socket."""

import json

from treeplay.record.lines import LineMaker
from treeplay.record.notices import RequestSeen, ResponseSeen
from treeplay.record.writer import Recorder


def record_offline(folder, exchanges, keeps_text=False, encoding="", api="chat"):
    """Each is headers, a request and a response, as bytes or JSON. They are 2 s apart."""
    with (path := folder / "recording.jsonl").open("wb") as file:
        recorder = Recorder(file.fileno(), LineMaker(keeps_text))
        for number, (headers, *bodies) in enumerate(exchanges, start=1):
            asked, answer = (b if isinstance(b, bytes) else json.dumps(b).encode() for b in bodies)
            recorder.take(RequestSeen(number, api, 2e9 + 2 * number, headers, "", asked))
            recorder.take(ResponseSeen(number, 200, 0.1, 1.0, encoding, answer))
    return path
