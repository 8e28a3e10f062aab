"""Test closed streams, bytes that are not UTF-8, text that poses as a command, and signals."""

import io
import json
import os
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.metrics.runs import request, write_run
from tests.replay import virtual
from tests.replay.scripted import Scripted
from tests.support import COMMAND
from tests.traces.real_text import SHAREGPT, write
from treeplay import traces
from treeplay.cli.commands.run import build_parser
from treeplay.cli.main import main
from treeplay.cli.terminal.panel import LivePanel
from treeplay.cli.terminal.progress import PlainView
from treeplay.cli.terminal.signals import SignalInterrupt
from treeplay.errors import InputError
from treeplay.replay.driver import Driver
from treeplay.replay.schedule.clock import to_ns
from treeplay.replay.schedule.virtual_clock import VirtualClock
from treeplay.replay.tracking.live_metrics import LiveMetrics
from treeplay.settings import Settings
from treeplay.store.state import State
from treeplay.traces.text.source import source_text
from treeplay.traces.trace_set import TraceSet

LATIN_1 = os.fsdecode(b"caf\xe9")
FORGED = "::error::a\nforged\r::b\u2028forged ##[error] ##vso[x]"


def parsed(*argv):
    return vars(build_parser().parse(list(argv)))


def assert_inert(text):
    assert not re.search(r"^\s*(::|forged)|##\w*\[", "\n".join(text.splitlines()), re.MULTILINE)


@pytest.mark.parametrize(("text", "ms"), [("2mins", 120_000), ("2 hrs", 7_200_000), ("2msecs", 2)])
def test_a_limit_in_minutes_is_not_in_milliseconds(text, ms):
    assert parsed("--slo", f"e2e={text}")["slo"] == [("e2e_p90_ms", ms)]


@pytest.mark.parametrize(
    "flag", ["--duration=1 30", "--grace=5 m s", "--slo=e2e=1 5s", "--slo=tps=3 0", "--rate=1e-320"]
)
def test_a_value_that_could_be_misread_is_refused(flag):
    with pytest.raises(InputError, match="is not a"):
        parsed(flag)


def test_the_flag_of_another_tool_suggests_ours():
    with pytest.raises(InputError, match=r"did you mean --metrics-url\?"):
        parsed("--server-metrics", "node:8000")


@pytest.mark.parametrize("flag", ["--model", "--url", "--api-key", "--cache-salt", "--tokenizer"])
def test_text_to_send_must_be_utf8(flag):
    with pytest.raises(InputError, match=f"{flag}: it is not valid UTF-8"):
        parsed(flag, LATIN_1)


def test_a_run_with_no_streams_and_names_that_are_not_utf8_has_a_result(tmp_path):
    trace, out = write(tmp_path, [*SHAREGPT, {"conversations": []}], LATIN_1), tmp_path / "out"
    with Scripted() as server:
        flags = ["--trace", trace, "--label", f"at={LATIN_1}", "--once", "--url", server.url]
        closed = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"]
        done = subprocess.run([*closed, *COMMAND, *flags, "--out", out], timeout=60)
    result = json.loads((out / "result.json").read_text())
    assert done.returncode in (0, 1)
    assert (result["requests"]["ok"], result["labels"]) == (2, {"at": "caf\\xe9"})
    assert result["settings"]["trace"].endswith("caf\\xe9")


def test_a_closed_standard_input_is_an_empty_trace():
    closed = ["sh", "-c", 'exec "$@" <&-', "sh"]
    done = subprocess.run([*closed, *COMMAND, "inspect", "-"], capture_output=True, timeout=60)
    assert done.returncode == 2 and b"is empty" in done.stderr


@pytest.mark.parametrize(
    "command",
    [
        "inspect",
        "inspect --json",
        "convert --out {}.out",
        "--dry-run --once --max-context 99 --trace",
    ],
)
def test_no_text_of_a_trace_or_path_begins_a_line(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    call = {"in": 20, "out": 1}
    items = [call, {"agent_id": FORGED, "requests": [call]}, call]
    rows = [{"id": FORGED, "requests": items}, {"requests": [{"in": 500, "out": 1}]}]
    name = write(tmp_path, rows, FORGED).name
    assert main([*(word.format(name) for word in command.split()), name]) == 0
    assert main(["inspect", f"{name}.absent"]) == 2
    assert_inert("".join(capsys.readouterr()))


def test_no_text_of_a_server_or_label_begins_a_line_even_after_wrapping(tmp_path, capsys):
    base, new = tmp_path / "a", tmp_path / FORGED
    failure = request(outcome="failed", cause="http", message="::x " * 99)
    write_run(base, [request()], label={"at": "a"})
    write_run(new, [request(), failure], version=FORGED, label={"at": FORGED})
    for words in (["report", new], ["report", tmp_path], ["compare", base, new]):
        main(list(map(str, words)))
        shown = "".join(capsys.readouterr())
        assert "forged" in shown
        assert_inert(shown)


def test_json_keeps_text_that_a_runner_would_obey(tmp_path, capsys):
    write_run(tmp_path, [request()], version=FORGED)
    main(["report", str(tmp_path), "--json"])
    assert json.loads(capsys.readouterr().out)["server"]["version"] == FORGED


@pytest.mark.parametrize("command", ["inspect", "convert --out {}.out", "synth --out {}.out --fit"])
def test_a_file_that_is_not_json_is_refused_in_a_few_lines(command, tmp_path, capsys):
    (path := tmp_path / "table").write_text("just some words\n" * 1500)
    assert main([*(word.format(path) for word in command.split()), str(path)]) == 2
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) <= 7 and f"{path}:1: this and the next 1,000 rows" in lines[-1]


def test_a_dry_run_outlasts_the_timeout_of_warm_up(capsys):
    flags = "--workload 1k8k --conc 1 --warmup-requests 20 --dry-run --json"
    assert main(flags.split()) == 0
    assert json.loads(capsys.readouterr().out)["points"][0]["totals"]["warmup"]["requests"] == 20


def test_a_dry_run_refuses_what_cannot_be_run(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("treeplay.experiments.dry_run._MAX_LIVE_TREES", 50)
    assert main(["--dry-run", "--isl=9", "--osl=9", "--rate=1e7"]) == 2
    assert main(["--dry-run", "--api=completions", f"--trace={write(tmp_path, SHAREGPT)}"]) == 2
    assert re.search(r"lower --rate.*\n.*leave out --api", capsys.readouterr().err)


def test_billions_of_arrivals_are_counted_without_drawing_each():
    tree = virtual.tree(virtual.request(0, 1, [1]))
    sent = virtual.play([tree], 400, conc=1, rate=1e7, arrival="constant", duration=300)
    assert sent.window.never_started == 3 * 10**9 - 1


@pytest.mark.parametrize(
    "read", [lambda path: next(TraceSet(str(path)).trees()), lambda path: source_text(0, path)]
)
def test_a_signal_ends_the_wait_for_a_pipe(read, tmp_path, monkeypatch):
    handlers = {}
    monkeypatch.setattr(signal, "signal", handlers.__setitem__)
    monkeypatch.setattr(traces, "waits_for_pipes", True)
    SignalInterrupt().is_armed = True
    os.mkfifo(path := tmp_path / "pipe")
    with ThreadPoolExecutor() as pool, path.open("r+b", buffering=0):
        waiting = pool.submit(read, path)
        handlers[signal.SIGTERM](signal.SIGTERM, None)
        with pytest.raises(InputError, match="interrupted"):
            waiting.result(30)


def test_priming_shows_its_time_and_tokens(capsys):
    tree = virtual.tree(virtual.request(0, 1, [1, 2, 3]), virtual.request(9, 1, [1, 2, 3, 4]))
    clock = VirtualClock()
    driver = Driver(clock, Settings(conc=2), iter([(0, tree)] * 2), State())
    figures = LiveMetrics(clock)
    next(driver.phases.warm_up())
    figures.on_ended(request(phase="primer", asked_prompt_tokens=12))
    driver._sender = SimpleNamespace(send=lambda tracked: None)
    clock.run(clock.wait_until(lambda: False, to_ns(35)))
    PlainView(as_json=False).update(driver, figures)
    assert (
        "priming, 0 of 2 requests, 12 of 24 prompt tokens, 0:35 so far" in capsys.readouterr().err
    )


@pytest.mark.parametrize(("believes_cached", "hit"), [(True, 0.75), (False, None)])
def test_the_live_view_has_no_hit_where_replies_call_transfers_cached(believes_cached, hit):
    figures = LiveMetrics(VirtualClock(), believes_cached)
    figures.on_ended(request(prompt_tokens=100, cached_tokens=75))
    assert figures.recent().prefix_hit == hit


def on_screen(output):
    """Return the rows that a terminal would show. Only the panel's control codes are handled."""
    rows, row = [""], 0
    for piece in re.split(r"(\n|\r\x1b\[J|\x1b\[A|\r)", output):
        if piece == "\r\x1b[J":
            rows[row:] = [""]
        elif piece in ("\n", "\x1b[A"):
            row += 1 if piece == "\n" else -1
            rows += [""] * (row + 1 - len(rows))
        elif piece != "\r":
            rows[row] += piece
    return rows


def test_the_panel_leaves_no_line_behind_and_erases_no_other():
    panel = LivePanel(terminal := io.StringIO())
    for point in ("point 1", "point 2"):
        terminal.write(f"{point}\n")
        panel.draw("a\nb\nc")
        panel.draw("d\ne")
        assert on_screen(terminal.getvalue())[-3:] == [point, "d", "e"]
        panel.clear()
    assert on_screen(terminal.getvalue()) == ["point 1", "point 2", ""]
