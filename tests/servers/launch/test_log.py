"""Test how a launched server's output is logged, and how the cause of its end is found."""

import os
import threading

import pytest

from treeplay.servers.launch import log
from treeplay.servers.redaction.text import redact_text


@pytest.fixture
def copy(tmp_path):
    """Return a function that copies output to a log, and returns the log and its losses.

    The function sets `release` only after it has written all the output.
    """

    def copied(output, redact=redact_text, release=None):
        source, sink = os.pipe()
        losses = []
        with (tmp_path / "server.log").open("a+b") as file:
            copier = log.LogCopier(source, file.fileno(), redact, lambda: losses.append(True))
            with os.fdopen(sink, "wb") as pipe:
                pipe.write(output)
            if release:
                release.set()
            copier.flush(60, is_closed=True)
        os.close(source)
        return (tmp_path / "server.log").read_text(), losses

    return copied


def numbered(count):
    return b"".join(b"line %d of the server's log\n" % number for number in range(count))


def test_the_server_does_not_wait_for_a_log_that_is_stuck_and_the_end_survives(copy):
    disk = threading.Event()
    text, losses = copy(
        numbered(400_000) + b"RuntimeError: the end", lambda t: disk.wait() and t, disk
    )
    assert text.endswith("line 399999 of the server's log\nRuntimeError: the end\n")
    assert losses and "left out lines" in text and "line 200000 " not in text


def test_a_log_past_its_limit_keeps_its_start_and_its_end(copy, monkeypatch):
    for name, size in (
        ("_MAX_LOG_BYTES", 400_000),
        ("_KEPT_START_BYTES", 1000),
        ("_KEPT_END_BYTES", 50_000),
    ):
        monkeypatch.setattr(log, name, size)
    text, losses = copy(numbered(100_000), str)
    first, *between, last = text.splitlines()
    assert (first, last) == ("line 0 of the server's log", "line 99999 of the server's log")
    assert losses and len(text) <= 400_000
    assert (
        sum(not line.startswith("line ") for line in between) == 1
    )  # the marker, and no half line


def test_a_short_log_is_whole(copy):
    assert copy(numbered(1000)) == (numbered(1000).decode(), [])


@pytest.mark.parametrize(
    "line", [r"+ echo 'Args(api_key='\''sesame'\'')'", "+ docker login -u me -p sesame registry"]
)
def test_a_shells_trace_gives_away_no_secret(copy, line):
    assert "sesame" not in copy(line.encode())[0]


def test_the_log_takes_bars_colours_bad_bytes_and_endless_lines(copy):
    text, _ = copy(b"1%\r2%\r\n\x1b[31mred\x1b[0m \xff\n" + b"word " * 20_000 + b"\nend")
    *first, long, last = text.splitlines()
    assert (first, last) == (["1%", "2%", "red \ufffd"], "end")
    assert long.endswith("word ...") and len(long) < 33_000


def test_the_cause_line_is_the_error_and_not_the_clean_up():
    lines = [
        "[2026-01-01 10:00:00 TP0] Scheduler hit an exception: Traceback (most recent call last):",
        '    raise ValueError("out of memory, perhaps")',
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB",
        "ConnectionError: the scheduler is gone",
        "[2026-01-01 10:00:01] Received sigquit from a child process.",
    ]
    assert log.find_cause_line(lines).startswith("OutOfMemoryError: CUDA out of memory. Tried")
    assert log.find_cause_line(lines[:2] + lines[3:]) == "ConnectionError: the scheduler is gone"
    assert log.find_cause_line(lines[3:4] + ["[TP0] shutting down"] * 150) == lines[3]
    assert log.find_cause_line(["loading", "Killed"]) is None
