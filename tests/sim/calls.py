"""Call the simulator with a plain client, which shares no code with treeplay's own."""

import contextlib
import http.client
import json
import time

CHAT = "/v1/chat/completions"


def chat(text="hello", tokens=8, **fields):
    return {
        "messages": [{"role": "user", "content": text}],
        "max_tokens": tokens,
        "stream": True,
        "stream_options": {"include_usage": True},
        **fields,
    }


@contextlib.contextmanager
def sent(url, route, body=None, headers=None):
    """Send a request, and yield its open connection with the reply unread."""
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=20)
    with contextlib.closing(connection):
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection.request("GET" if body is None else "POST", route, data, headers or {})
        yield connection


def call(url, route, body=None, headers=None):
    with sent(url, route, body, headers) as connection:
        response = connection.getresponse()
        return response.status, response.read().decode()


def get(url, route, body=None):
    status, text = call(url, route, body)
    assert status == 200, text
    return json.loads(text)


def events(text):
    """Return a stream's events, or the one object of a reply that is not streamed."""
    parts = [part.removeprefix("data: ") for part in text.split("\n\n") if part]
    return [part if part == "[DONE]" else json.loads(part) for part in parts]


def usage(url, body, route=CHAT):
    return events(call(url, route, body)[1])[-2]["usage"]


def outcomes(url):
    return {name: count for name, count in get(url, "/sim/stats")["outcomes"].items() if count}


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
