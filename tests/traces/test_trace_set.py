import gzip
import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from msgspec.structs import replace

from tests.support import ROOT
from tests.traces.weka_examples import call, entry
from treeplay.errors import InputError
from treeplay.traces.model import Skipped
from treeplay.traces.read.compression import zstd
from treeplay.traces.read.json_rows import decode_rows
from treeplay.traces.trace_set import TraceSet


def trace(name):
    requests = [call(0, 1, [1, 2]), entry("X", 2, [call(0, 1, [1, 7])]), call(5, 1, [1, 2, 3])]
    return {"id": name, "block_size": 4, "note": 'é}{"hash_ids": [\\', "requests": requests}


TRACES = [trace("a"), trace("b"), trace("c")]
LINES = [json.dumps(value, ensure_ascii=False).encode() + b"\n" for value in TRACES]
CLEAN = b"".join(LINES)
SAVED_AS = {
    "byte-order marks": b"".join(b"\xef\xbb\xbf" + line for line in LINES),
    "crlf and blank lines": CLEAN.replace(b"\n", b"\r\n \r\n"),
    "no last newline": CLEAN.strip(),
    "one line": CLEAN.replace(b"\n", b""),
    "array": json.dumps(TRACES).encode(),
    "pretty array": json.dumps(TRACES, indent=2).encode(),
    "pretty objects": "\n".join(json.dumps(value, indent=2) for value in TRACES).encode(),
    "unindented objects": "\n".join(json.dumps(value, indent=0) for value in TRACES).encode(),
    "floats": json.dumps(json.loads(json.dumps(TRACES), parse_int=float)).encode(),
    "strings": json.dumps(json.loads(json.dumps(TRACES), parse_int=str)).encode(),
    "nulls and extra keys": CLEAN.replace(b'"out"', b'"model": null, "ttft": NaN, "out"'),
}
PACKED_AS = {
    "utf-16": CLEAN.decode().encode("utf-16"),
    "gzip members": b"".join(map(gzip.compress, LINES)),
    "zstd frames": b"".join(map(zstd.compress, LINES)),
    "zstd after a skippable frame": b"\x50\x2a\x4d\x18\2\0\0\0hi" + zstd.compress(CLEAN),
    # By RFC 8878: a header that asks for a 2 GiB window, as `zstd --long=31` does; one raw block.
    "zstd long window": b"\x28\xb5\x2f\xfd\0\xa8"
    + (len(CLEAN) << 3 | 1).to_bytes(3, "little")
    + CLEAN,
}


def read(tmp_path, content):
    path = tmp_path / "trace"
    path.write_bytes(content)
    return list(TraceSet(str(path)).trees())


def outline(items):
    """Return the id of each tree, and the line number of each skipped row."""
    return [int(i.origin.split(":")[-1]) if isinstance(i, Skipped) else i.trace_id for i in items]


@pytest.mark.parametrize("form", SAVED_AS | PACKED_AS)
def test_a_file_gives_the_same_trees_however_it_was_saved(tmp_path, form):
    saved, clean = (read(tmp_path, content) for content in ((SAVED_AS | PACKED_AS)[form], CLEAN))
    assert outline(saved) == ["a", "b", "c"]
    assert [replace(t, origin="") for t in saved] == [replace(t, origin="") for t in clean]


@pytest.mark.parametrize("form", SAVED_AS)
def test_rows_do_not_depend_on_where_chunks_end(form):
    content = SAVED_AS[form]
    bytewise = decode_rows((bytes([byte]) for byte in content), "f")
    assert repr(list(bytewise)) == repr(list(decode_rows(iter([content]), "f")))


def test_a_line_cut_anywhere_costs_only_that_line():
    for cut in range(1, len(LINES[1]) - 1):
        content = LINES[0] + LINES[1][:cut] + b"\n" + LINES[2]
        first, bad, last = decode_rows(iter([content]), "f")
        assert (first.origin, bad.skipped.origin, last.origin) == ("f:1", "f:2", "f:3"), cut


@pytest.mark.parametrize(
    "line, complaint",
    [
        (b"{'id': 1}", "bad JSON"),
        (b'{"requests": [{"hash_ids": [1,,2]}]}', "bad JSON"),
        (b'{"requests": [{"hash_ids": [1]}, {"hash_ids": [1,]}]}', "bad JSON"),
        (b'{"id": "\xff"}', "UTF-8"),
        (b"a,b,c", "not a JSON object"),
        (b"[1, 2]", "not a JSON object"),
        (b'{"id": "x"}', "requests is missing"),
    ],
)
def test_a_bad_row_is_reported_with_its_line_and_reading_goes_on(tmp_path, line, complaint):
    items = read(tmp_path, LINES[0] + b"\n" + line + b"\n" + LINES[1])
    assert outline(items) == ["a", 3, "b"]
    assert items[1].reason == "malformed" and complaint in items[1].message


def test_an_error_inside_a_long_object_names_its_own_line(tmp_path):
    lines = json.dumps(TRACES[0], indent=2).splitlines()
    lines[-4] = "oops"
    assert outline(read(tmp_path, "\n".join(lines).encode())) == [len(lines) - 3]


def test_an_array_that_is_never_closed_is_reported(tmp_path):
    assert outline(read(tmp_path, SAVED_AS["array"][:-1])) == ["a", "b", "c", 1]


def test_a_row_of_real_text_keeps_a_field_called_hash_ids():
    value = {"messages": [{"content": "requests", "hash_ids": [1, 2]}]}
    (row,) = decode_rows(iter([json.dumps(value).encode()]), "f")
    assert row.value == value


def test_an_unknown_format_lists_the_fields_found(tmp_path):
    (skipped,) = read(tmp_path, b'{"colour": 1}')
    assert "['colour'] fit no known format" in skipped.message


@pytest.mark.parametrize("form", PACKED_AS)
def test_a_cut_off_file_ends_the_reading(tmp_path, form):
    with pytest.raises(InputError, match="trace: cut off or damaged"):
        read(tmp_path, PACKED_AS[form][:-5])


@pytest.mark.parametrize("compress", [gzip.compress, zstd.compress])
def test_the_traces_before_a_cut_are_read(tmp_path, compress):
    (path := tmp_path / "trace").write_bytes(compress(CLEAN) + compress(CLEAN)[:12])
    trees = TraceSet(str(path)).trees()
    assert outline(next(trees) for _ in TRACES) == ["a", "b", "c"]
    with pytest.raises(InputError, match="cut off or damaged"):
        next(trees)


def test_an_empty_file_is_an_error(tmp_path):
    with pytest.raises(InputError, match="is empty"):
        read(tmp_path, b"\n")


def test_traces_with_the_same_id_get_unique_ids(tmp_path):
    assert outline(read(tmp_path, LINES[0] * 2)) == ["a", "a#2"]


def test_a_folder_is_read_by_name_and_only_as_far_as_needed(tmp_path):
    files = {"2.jsonl.gz": gzip.compress(LINES[1]), "1.json": LINES[0], "3.json": b"\x1f\x8b cut"}
    for name, content in {**files, "0.txt": b"notes", "._1.json": b"\0"}.items():
        (tmp_path / name).write_bytes(content)
    trace_set = TraceSet(str(tmp_path))
    trees = trace_set.trees()
    assert (outline([next(trees), next(trees)]), trace_set.format) == (["a", "b"], "weka")


def test_a_pipe_can_be_read_twice(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[gzip.compress(CLEAN)], daemon=True).start()
    trace_set = TraceSet(str(pipe))
    assert outline(trace_set.trees()) == outline(trace_set.trees()) == ["a", "b", "c"]


READ = """
import resource, sys
from treeplay.errors import InputError
from treeplay.traces.trace_set import TraceSet
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
try:
    print(*(getattr(item, "trace_id", "skipped") for item in TraceSet(sys.argv[1]).trees()))
except InputError as error:
    print(error)
"""


def read_capped(source, cwd=None, stdin=b"", **variables):
    """Read a trace set in a separate process that is limited to 1 GiB and 30 CPU seconds."""
    env = {**os.environ, "PYTHONPATH": str(ROOT), **variables}
    command = [sys.executable, "-c", READ, str(source)]
    done = subprocess.run(command, cwd=cwd, env=env, input=stdin, capture_output=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, b"")  # A library must print nothing.
    return done.stdout.decode().strip()


@pytest.mark.parametrize("name", ["-", "/dev/stdin"])
def test_standard_input(name):
    assert read_capped(name, stdin=CLEAN) == "a b c"


def repeated(start, unit, mebibytes, end=b""):
    frame = zstd.compress(unit * (2**20 // len(unit)))
    return zstd.compress(start) + frame * mebibytes + zstd.compress(end)


def weka_row(requests):
    return json.dumps({"requests": requests}).encode()


PAST_A_LIMIT = {
    "512 MiB": lambda: repeated(b'{"id": "', b"x", 4096),
    "10,000,000 values": lambda: repeated(b'{"requests": [', b"{},", 100, b"{}]}"),
    "rows are not JSON": lambda: repeated(b"", b"x\n", 100),
    "JSON nested": lambda: b'{"requests": ' + b"[" * 10**5 + b"]" * 10**5 + b"}",
    "32 deep": lambda: b'{"requests": [' * 40 + b'{"in": 1, "out": 1}' + b"]}" * 40,
    "messages": lambda: weka_row([{"in": 128 * i, "out": 1} for i in range(8000)]),
}


@pytest.mark.parametrize("limit", PAST_A_LIMIT)
def test_a_file_past_a_limit_is_refused_within_a_cap_on_memory_and_time(tmp_path, limit):
    (path := tmp_path / "trace").write_bytes(PAST_A_LIMIT[limit]())
    printed = read_capped(path)
    assert (
        printed.startswith(f"{path}:1: ") and limit in printed and "which is the limit" in printed
    )


def test_decompressed_size_is_limited(tmp_path, monkeypatch):
    monkeypatch.setattr("treeplay.traces.limits.FILE_BYTES", len(CLEAN) - 1)
    with pytest.raises(InputError, match="which is the limit"):
        read(tmp_path, gzip.compress(CLEAN))


class Hub(BaseHTTPRequestHandler):
    """This server stands in for Hugging Face, and has the one dataset `team/traces`."""

    def do_GET(self):
        self.server.requested_paths.append(self.path)
        files = {"traces.jsonl": CLEAN, "stats.json": b"{}", "README.md": b""}
        listing = {"id": "team/traces", "siblings": [{"rfilename": name} for name in files]}
        pages = {f"/datasets/team/traces/resolve/main/{name}": files[name] for name in files}
        pages["/api/datasets/team/traces"] = json.dumps(listing).encode()
        body = pages.get(self.path.split("?")[0]) if self.server.up else None
        self.send_response(404 if body is None else 200)
        self.send_header("X-HF-Warning", "unauthenticated; set a token")
        self.send_header("X-Repo-Commit", "1" * 40)
        self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body or b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requested_paths, server.up = [], True
        server.variables = variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "TQDM_POSITION": "-1",  # This shows progress bars even without a terminal.
            "no_proxy": "127.0.0.1",
        }
        server.read = lambda name, **more: read_capped(name, tmp_path, **variables | more)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_a_dataset_is_downloaded_and_then_read_from_the_cache_without_the_hub(hub):
    assert hub.read("team/traces") == "a b c"
    hub.up = False
    assert "HF_HUB_OFFLINE=1" in hub.read("hf:team/traces")
    assert hub.read("hf:team/traces", HF_HUB_OFFLINE="1") == "a b c"
    assert hub.read("hf:team/traces/traces.jsonl", HF_HUB_OFFLINE="1") == "a b c"


def test_the_command_line_shows_a_download(hub):
    command = [sys.executable, "-m", "treeplay", "inspect", "hf:team/traces"]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | hub.variables, capture_output=True)
    assert done.returncode == 0 and b"100%" in done.stderr


def test_one_cached_file_of_a_dataset_is_read_when_the_hub_is_gone(hub):
    assert hub.read("hf:team/traces/traces.jsonl") == "a b c"
    hub.shutdown()
    hub.server_close()
    assert hub.read("hf:team/traces/traces.jsonl") == "a b c"
    assert "did not serve it" in hub.read("hf:team/traces/other.jsonl", HF_HUB_OFFLINE="1")


def test_a_name_that_is_neither_a_path_nor_a_dataset_is_an_error(hub):
    assert hub.read("team/trcaes").startswith("team/trcaes: no such file or folder")


@pytest.mark.parametrize("name", ["data/agentic.jsonl", "here/agentic", "./team/traces"])
def test_a_name_that_looks_like_a_path_is_never_sent_to_the_hub(hub, tmp_path, name):
    (tmp_path / "here").mkdir()
    assert "no such file or folder" in hub.read(name)
    assert hub.requested_paths == []
