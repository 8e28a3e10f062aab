import gzip
import json
import os

import pytest

from treeplay.errors import InputError
from treeplay.servers import server_log
from treeplay.servers.redaction.secrets import Secrets
from treeplay.servers.server_log import MAX_KINDS, check_log, new_warnings, read_log
from treeplay.store.diagnostics import ServerLog, WarningKind

SGLANG = "[2026-01-01 10:00:00 DP0 TP1] "
TEXT = "--enable-foo is deprecated; set SGLANG_USE_FP8 instead."


@pytest.fixture
def read(tmp_path):
    def of(content, secrets=None, hidden=()):
        path = tmp_path / "server.log"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_log(str(path), secrets or Secrets(), hidden)

    return of


@pytest.mark.parametrize(
    "line",
    [
        TEXT,
        SGLANG + TEXT,
        f"\ufeff{SGLANG}\x1b[33m{TEXT}\x1b[0m\r\n",
        f"{SGLANG}{TEXT}\n".encode("utf-16"),
        b"\xff\xc0" + (SGLANG + TEXT).encode(),
        f"\r  0%|  | 0/2 [00:00<?, ?it/s]\r 50%|# | 1/2 [00:01<00:01,  1.00it/s]{SGLANG}{TEXT}",
        f"2026-01-01T10:00:00.123456789Z {SGLANG}{TEXT}",
        f"2026-01-01T10:00:00.1Z stderr F  3: [rank3]:{SGLANG}{TEXT}",
        f"(Worker pid=71, ip=10.0.0.2) {SGLANG}{TEXT} [repeated 7x across cluster] (Ray dedups)",
        json.dumps({"log": f"{SGLANG}{TEXT}\n", "stream": "stderr"}),
        json.dumps({"time": "2026-01-01T10:00:00Z", "level": "WARN", "message": TEXT}),
        f"(EngineCore_DP0 pid=9) WARNING 01-01 10:00:00 [config.py:12] {TEXT}",
        f"2026-01-01T10:00:00.123456Z  WARN dynamo_llm::kv_router: {TEXT}",
        f"[rank0]:W0101 10:00:00.123000 4242 torch/distributed/run.py:774] {TEXT}",
        f"[W101 10:00:00.123456789 ProcessGroupNCCL.cpp:1538] {TEXT}",
        f"0.00.123.456 W {TEXT}",
        f"Dec 29 02:17:06 gpunode python3[4242]: {SGLANG}{TEXT}",
        f"2026-01-01T10:00:00+0000 gpunode sglang[7]: {SGLANG}{TEXT}",
        f"WARNING:sglang.srt.server_args:{TEXT}",
    ],
)
def test_every_format_gives_the_same_kind(read, line):
    assert read(line) == ServerLog(1, 1, [WarningKind(TEXT, 1)])


@pytest.mark.parametrize(
    "line",
    [
        SGLANG + "server_args=ServerArgs(log_level='warning', note='it failed')",
        SGLANG + "Receive: obj=GenerateReqInput(text='the build failed with an error')",
        SGLANG + 'INFO:     127.0.0.1:5 - "POST /generate HTTP/1.1" 500 Internal Server Error',
        SGLANG + "Decode batch, #running-req: 3, #retracted-req: 0, cuda graph: True",
        SGLANG + "The server is fired up and ready to roll!",
        "INFO 01-01 10:00:00 [logger.py:4] Prefix caching is disabled",
        "srv  log_server_r: request: POST /error 127.0.0.1 200",
        '{"event": "request.received", "obj": {"text": "it failed"}}',
    ],
)
def test_arguments_requests_and_news_are_no_warnings(read, line):
    assert read(line) == ServerLog(1, 0, [])


def test_python_keeps_its_class_and_a_traceback_counts_once(read):
    log = read(
        "/a/sglang/environ.py:12: DeprecationWarning: Variable 'SGLANG_OLD' is old\n"
        "  warnings.warn(message)\n"
        "/b/sglang/environ.py:99: DeprecationWarning: Variable 'SGLANG_OLD' is old\n"
        "ERROR 01-01 10:00:00 [core.py:1] Traceback (most recent call last):\n"
        "ERROR 01-01 10:00:00 [core.py:1]     raise error\n"
        "ERROR 01-01 10:00:00 [core.py:1] torch.OutOfMemoryError: Tried to allocate 2.00 GiB\n"
    )
    assert log.kinds[0] == WarningKind("DeprecationWarning: Variable 'SGLANG_OLD' is old", 2)
    assert log.kinds[1].text.startswith("OutOfMemoryError: Tried to allocate *")
    assert log.warnings == 3


def test_what_varies_is_masked_and_names_stay_apart(read):
    log = read(
        "TP0 failed at 0x7f3a on 10.0.0.1:80 after 1.5s in /a/b/pool.py:12, rid=ab12\n"
        "TP7 failed at 0x55ee on 10.2.0.9:81 after 20s in /c/pool.py:340, rid=ffe0\n"
        "SGLANG_USE_FP4 is deprecated\nSGLANG_USE_FP8 is deprecated\n"
    )
    assert log.kinds == [
        WarningKind("* failed at * on * after * in pool.py, rid=*", 2),
        WarningKind("SGLANG_USE_FP4 is deprecated", 1),
        WarningKind("SGLANG_USE_FP8 is deprecated", 1),
    ]


@pytest.mark.parametrize(
    "text",
    [
        "foo=swordfish",
        "foo = 'my swordfish'",
        "foo=[1, swordfish]",
        "https://me:swordfish@host/swordfish?a=swordfish",
        "me:swordfish@host",
        "swordfish.prod.example.internal",
        "the token that was given: swordfish",
        "/mnt/swordfish/model",
        "swordfish22",
        "sk-swordfish",
        "hf_swordfish",
        "xQswordfishZpLmRtYvB",
        "correct-horse-battery-swordfish",
        "Authorization: Bearer swordfish",
        "the password is swordfish",
        "--api-key swordfish",
        "{'hfToken': 'swordfish'}",
        '{"token":"swordfish"}',
        "the prompt 'tell me about swordfish",
    ],
)
def test_what_may_be_a_secret_is_masked(read, text):
    (kind,) = read(f"{SGLANG}Login failed with {text}").kinds
    assert kind.text.startswith("Login failed with") and "swordfish" not in kind.text


def test_warnings_about_tokens_or_dictionaries_keep_their_words(read):
    log = read("Unknown token id, disabling cuda graph\nWARNING {'a': 1} is deprecated")
    texts = [kind.text for kind in log.kinds]
    assert texts == ["Unknown token * disabling cuda graph", "{'a': *} is deprecated"]


def test_known_secrets_are_masked_though_they_are_words(read):
    secrets = Secrets()
    secrets.add("swordfish")
    log = read("Both swordfish and open sesame failed", secrets, ["open sesame"])
    assert log.kinds == [WarningKind("Both * and * failed", 1)]


def test_lines_may_be_cut_anywhere_and_be_of_any_length(read, monkeypatch):
    content = f"{TEXT}\r\nIt failed {'very ' * 30_000}\n{TEXT}"
    whole = read(content)
    monkeypatch.setattr(server_log, "_CHUNK_BYTES", 37)
    assert read(content) == whole
    assert [kind.count for kind in whole.kinds] == [2, 1]
    assert max(len(kind.text) for kind in whole.kinds) <= 1000


def test_kinds_are_bounded(read):
    log = read("".join(f"SGLANG_X_{n} is deprecated\n" for n in range(MAX_KINDS + 5)))
    assert (log.warnings, len(log.kinds)) == (MAX_KINDS + 5, MAX_KINDS) and log.reason


def test_only_a_plain_file_is_taken(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "packed").write_bytes(gzip.compress(b"It failed"))
    (tmp_path / "plain").touch()
    check_log("~/plain")
    for path in ("~/pipe", "~/packed", "~/absent", "~"):
        with pytest.raises(InputError, match=r"--server-log ~.*; give the plain file"):
            check_log(path)
        assert read_log(path, Secrets()).reason.startswith("the log could not be read")


def log_of(unkept=0, **counts):
    kinds = [WarningKind(*each) for each in counts.items()]
    return ServerLog(100, sum(counts.values()) + unkept, kinds)


def test_new_kinds_are_those_in_no_baseline():
    new = log_of(a=1, b=1, c=2, d=60)
    assert new_warnings([log_of(a=9), log_of(b=1)], new) == log_of(d=60, c=2).kinds


def test_a_warning_is_not_new_for_having_one_more_word_masked():
    def saying(text):
        return ServerLog(1, 1, [WarningKind(text, 1)])

    base = [saying("Attention backend flashinfer is slow")]
    assert new_warnings(base, saying("Attention backend * is slow")) == []
    assert len(new_warnings(base, saying("Attention backend *"))) == 1


def test_what_a_baseline_may_have_had_is_not_new():
    new = log_of(c=2, d=60)
    assert new_warnings([ServerLog(0, 0, [], "unread")], new) == []
    assert new_warnings([log_of(unkept=5, a=2)], new) == log_of(d=60).kinds
