"""These cases are recorded with a release, and run again with every later one.

Each command runs in a copy of the release's folder, so that every path in a golden is relative.
"""

import asyncio
import contextlib
import json
import re
import shlex
import subprocess

from tests.replay.scripted import Call, Scripted

COMMANDS = "run report compare history export inspect convert synth plan sim".split()  # noqa: SIM905

_SIM = "--sim --sim-args='--dp-size 2 --stream-interval 1 --step-ms {}'"
_SESSIONS = "--trace trace.jsonl --tokenizer . --time-scale 0 --max-output 24 --duration 2"
_FIXED = "--isl 128 --osl 20 --tokenizer . --warmup-requests 0"


def night(step_ms=10):
    return f"{_SESSIONS} --conc 4 --slo ttft_p90=5s --gpus 2 {_SIM.format(step_ms)}"


SWEEP = f"{_FIXED} --conc 1,2,3 --duration 2 --label tp=2 {_SIM.format(10)}"
KILLED = f"{_FIXED} --conc 2 --duration 4 {_SIM.format(10)}"
RAMP = f"{_FIXED} --ramp --conc 1,4 --requests 8 --slo ttft_max=150ms {_SIM.format(40)}"
SEARCH = f"{_FIXED} --search --conc 2 --requests 3 --slo ttft_p90=5s {_SIM.format(10)}"

COMMANDS_OF_97B96F4 = [*COMMANDS[1:], "", "calibrate", "ab", "bisect", "tune", "record"]

# Day 2 does not start, and day 4 is slower.
BUILD_SCRIPT = """\
[ "$DAY" = 2 ] && { echo "ImportError: no module named kernels"; exit 1; }
[ "$DAY" -ge 4 ] && slower="--step-ms 13 --server-flag fused_moe=false"
echo "WARNING: the fused kernel is not available on day $DAY"
exec treeplay sim --port "$PORT" --step-ms 10 --server-flag fused_moe=true $slower
"""
_SERVED = f"{_SESSIONS} --grace 2 --serve 'sh build.sh'"
# These are the commands that stored each folder, by its name.
EXPERIMENTS = {
    "calibrated": f"{night()} --calibrate --calibrate-for 5",
    "calibration": f"calibrate --conc 4 --calibrate-for 5 --tokenizer . {_SIM.format(10)}",
    "ab": f"ab {_SERVED} --conc 4 --vary day=1,4",
    "bisect": f"bisect {_SERVED} --conc 4 --vary day=1,2,3,4",
    "tune": f"tune {_SERVED} --conc 2,4 --slo ttft_p90=5s --vary day=1,2,4",
}

_VERDICT_FLAGS = (
    "--throughput-threshold 3% --latency-threshold 0.2 --latency-floor-ms 1 --hit-threshold 5% "
    "--failure-threshold 2% --waive conc=9 --match tp --strict --json --markdown out/a.md "
    "--junit out/a.xml --html out/a.html --out out"
)

# The exit code, JSON and written files of these commands follow from their input alone.
ANSWERS = {
    "report": "report run --json",
    "report-killed": "report killed --json",
    "report-sweep": "report sweep --json",
    "report-ramp": "report ramp --json",
    "report-search": "report search --json",
    "report-no-server": "report no-server --json",
    "report-nights": "report nights --json",
    "compare": f"compare nights/01 nights/02 nights/04 {_VERDICT_FLAGS}",
    "compare-sweeps": "compare sweep sweep --json",
    "compare-searches": "compare search search --json",
    "history": f"history nights {_VERDICT_FLAGS}",
    "export": "export run --out out --allow-invalid",
    "inspect": "inspect --trace trace.jsonl --block-size 64 --json",
    "convert": "convert --trace chats.jsonl --out out/chats.jsonl --tokenizer . --block-size 8 "
    "--skip-malformed",
    "synth": "synth --out out/made.jsonl --sessions 2 --seed 1 --block-size 128 --fit trace.jsonl "
    "--skip-malformed --max-context 4k --turns 2 --subagents 1 --subagent-turns 2 --growth 100 "
    "--first-prompt 500 --osl 9 --think-time 2s --max-think-time 1m --api-time 1",
    "plan": "plan --trace trace.jsonl --json --out out --conc 2,4 --max-total-tokens 4k,8k "
    "--hicache-ratio 0,3 --duration 30 --time-scale 0.5 --tree-idle-cap 5 --seed 1 --max-traces 5 "
    "--max-context 8k --block-size 64 --dp-size 2 --page-size 16 --max-running-requests 8 "
    "--chunked-prefill-size 2k --template-tokens 3 --no-affinity --prefill-tok-s 9000 "
    "--host-load-tok-s 1e5 --step-ms 9 --step-ms-per-request 1 --accept-length 2",
    "plan-like": "plan trace.jsonl --json --once --conc 2 --device-tokens 6k --host-tokens 9k "
    "--like run",
    "dry-run": "--trace trace.jsonl --conc 2,4 --duration 1m --preset agentx --dry-run --json",
    "dry-run-bursty": "--workload 1k1k --rate 2 --arrival bursty --burstiness 0.5 --conc 8 "
    "--duration 20 --dry-run --json",
    "dry-run-constant": "--workload agentic --max-context 8k --rate 0.5 --arrival constant "
    "--requests 30 --warmup 5 --dry-run --json",
    "dry-run-poisson": "--isl 99 --osl 9 --rate 3 --duration 9 --api completions --dry-run --json",
    "dry-run-recorded": "--trace arrivals.jsonl --once --dry-run --json",
}

_ONE_BY_ONE = "--tokenizer . --cache-salt golden --time-scale 0 --requests 4 --start-range 0,0"
_VLLM = {"/v1/models": {"data": [{"id": "m", "owned_by": "vllm"}]}}
_LLAMACPP = {"/v1/models": {"data": [{"id": "m", "owned_by": "llamacpp"}]}}
_SGLANG = {"/server_info": {"version": "0.5.23", "tp_size": 2}}

# Each case has its flags, and the pages of the server that the requests go to.
REQUESTS = {
    "sessions": ("--trace trace.jsonl", _SGLANG),
    "completions": ("--trace trace.jsonl --api completions", {}),
    "real-text": ("--trace chats.jsonl --live-replies", _VLLM),
    "fixed-lengths": ("--isl 70 --osl 3 --warmup-requests 0", _LLAMACPP),
    "own-text": ("--isl 70 --osl 3 --warmup-requests 0 --corpus words.txt", {}),
    "every-setting": (
        "--config flags.toml --trace trace.jsonl --range-ratio 0.5 --max-traces 2 --max-context 8k "
        "--max-output 7 --seed 3 --preset agentx --duration 1h30m --lane-warmup 1 --grace 500ms "
        "--warmup-requests 1 --slo ttft_p90=2s,tok_s_user>1 --model other --api chat "
        "--api-key sk-golden-key --header 'X-Team: golden-team' --wait-ready 5 --flush-cache "
        """--extra-body '{"top_p": 0.5, "ignore_eos": null}' --require 'version=0.5.*' --gpus 4 """
        "--label image=v1 --server-env server.env --max-failed 5% --expect-accept-length 1 "
        "--request-timeout 2m --stall-timeout 90 --warmup-timeout 1m --no-fail-fast --workers 2 "
        "--block-size 64 --routing-header X-Dynamo-Session-ID --tree-idle-cap 7 "
        "--system-idle-cap 0 --no-resume-at-start-point --packed-forks --overflow-ends-agent",
        _SGLANG,
    ),
}


# The wording under these keys may change. What was measured, and what was decided, may not.
_SENTENCE_KEYS = re.compile(
    r"lead|summary|notes|warnings|title|purpose|text|place|host|collapse|assumptions|omissions"
    r"|(\w+_)?reasons?"
)
SENTENCE = "<sentence>"


def without_wording(value, key=""):
    """Replace each sentence by a placeholder, so that a golden pins its place but not its words."""
    if isinstance(value, dict):
        return {name: without_wording(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [without_wording(item, key) for item in value]
    if isinstance(value, str) and key.endswith("sweep.csv"):
        return re.sub(r'"[^"]* [^"]*"', SENTENCE, value)
    if isinstance(value, str) and " " in value and _SENTENCE_KEYS.fullmatch(key):
        return SENTENCE
    return value


def call(command, flags, folder):
    words = [*command, *shlex.split(flags)]
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True, timeout=120)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def flags_of(command, name, folder):
    """Return each flag in the help's own column, and whether it takes a value."""
    word = "" if name == "run" else name  # The stored flags of a plain run are keyed "run".
    text = call(command, f"{word} --help", folder).stdout
    columns = re.findall(r"^  (-\S.*?)(?:  |$)", text, re.MULTILINE)
    return {
        flag: not column.split()[-1].startswith("-")
        for column in columns
        for flag in re.findall(r"(?<!\S)--?[a-z][\w-]*", column)
    }


def answer(command, name, folder):
    done = call(command, ANSWERS[name], folder)
    written = [*folder.glob("out/**/*.*"), *folder.glob(f"{name.removeprefix('report-')}/*.csv")]
    found = {
        "exit_code": done.returncode,
        "json": json.loads(done.stdout) if "--json" in ANSWERS[name] else None,
        "files": {str(path.relative_to(folder)): _content(path) for path in sorted(written)},
    }
    return without_wording(found)


def _content(path):
    if path.suffix == ".jsonl":
        return [json.loads(line) for line in path.read_text().splitlines()[:5]]
    if path.suffix == ".csv":
        return path.read_text().splitlines()[:5]
    is_printed_too = path.stem in ("comparison", "history", "plan")
    return json.loads(path.read_text()) if path.suffix == ".json" and not is_printed_too else None


class _Recorder(Scripted):
    """The recorder keeps the bytes of each request of the load."""

    def __init__(self, pages):
        super().__init__(Call.answer, pages)
        self.sent = []

    async def _serve(self, reader, writer):
        self._writers.add(writer)
        with contextlib.suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                size = re.search(rb"(?i)content-length: (\d+)", head)
                body = await reader.readexactly(int(size[1]) if size else 0)
                if b'"max_tokens"' in body and b"X-Request-ID: preflight" not in head:
                    self.sent.append((head + body).decode())
                target = head.split()[1].decode()
                await self._handle(Call(0, target, {}, json.loads(body or "{}"), reader, writer))
        writer.close()


def requests(command, name, folder):
    """Return the bytes that were sent, and the settings and server facts that the run stored."""
    flags, pages = REQUESTS[name]
    with _Recorder(pages) as server:
        done = call(command, f"{flags} {_ONE_BY_ONE} --url {server.url} --out out", folder)
    assert server.sent, done.stderr

    def without_chance(text):
        text = text.replace(f"127.0.0.1:{server.port}", "127.0.0.1:PORT")
        return re.sub(r"(?<=X-Request-ID: )\w+", "RUN", text)

    manifest = json.loads(without_chance((folder / "out" / "run.json").read_text()))
    return {
        "sent": sorted(map(without_chance, server.sent)),
        "command": sorted(shlex.split(manifest["command"])),
        **{key: manifest[key] for key in ("settings", "labels", "workload")},
        **{key: without_wording(manifest[key]) for key in ("prompts", "server")},
    }
