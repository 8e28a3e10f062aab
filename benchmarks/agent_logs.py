"""Measure start-up and memory on a large folder of Claude Code's logs, against reading all of it.

python -m benchmarks.agent_logs SAMPLE [--gb 2]

SAMPLE is a folder of real logs. It is copied, with new ids, until the size is reached.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

from benchmarks import meter
from benchmarks.known_server import Timing, ask, known_server
from tests.support import EXAMPLE

IDS = re.compile(
    r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|\b(?:msg|req|toolu)_\w+|\ba[0-9a-f]{16}\b"
)


TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def grow(sample: Path, folder: Path, copies: range) -> None:
    texts = {path: path.read_text() for path in sorted(sample.rglob("*.jsonl"))}
    for copy in copies:

        def renamed(text: str, copy=copy) -> str:
            return IDS.sub(lambda m: str(uuid.uuid5(uuid.NAMESPACE_OID, f"{copy}{m[0]}")), text)

        (project := folder / f"project-{copy}").mkdir(parents=True)
        for number, text in enumerate(texts.values()):
            (project / f"{number}.jsonl").write_text(renamed(text))


def run(folder: Path, conc: int, out: Path) -> str:
    with known_server(Timing(0.02, 0.005, 8)) as url:
        flags = ["--conc", conc, "--duration", 10, "--grace", 1, "--time-scale", 0.01, "--out", out]
        flags += ["--tokenizer", TOKENIZER]
        command = [sys.executable, meter.BENCH, "--trace", folder, "--url", url, *flags]
        began_s, quiet = time.monotonic(), subprocess.DEVNULL
        process = subprocess.Popen(list(map(str, command)), stdout=quiet, stderr=quiet)
        readings = meter.follow(process, lambda: {})
        requests = map(json.loads, (out / "requests.jsonl").read_text().splitlines())
        first = min(requests, key=lambda record: record["sent_ns"])
        manifest = json.loads((out / "run.json").read_text())
        waited_s = (
            manifest["origin_unix"]
            + first["sent_ns"] / 1e9
            - (time.time() - time.monotonic() + began_s)
        )
        assert ask(url)["requests"]
    return f"{conc} lanes: first request after {waited_s:.1f} s, {meter.peak_mb(readings):.0f} MB"


def read_all(folder: Path) -> str:
    began_s = time.monotonic()
    for path in folder.rglob("*.jsonl"):
        for line in path.open("rb"):
            json.loads(line)
    floor_s, began_s = time.monotonic() - began_s, time.monotonic()
    with tempfile.TemporaryFile() as printed:
        command = [sys.executable, meter.BENCH, "inspect", folder, "--json"]
        readings = meter.follow(
            subprocess.Popen(command, stdout=printed, stderr=subprocess.DEVNULL)
        )
        printed.seek(0)
        found = json.load(printed)
    return (
        f"inspect: {found['sessions']:,} sessions and {found['requests']:,} requests in "
        f"{time.monotonic() - began_s:.0f} s, {meter.peak_mb(readings):.0f} MB; "
        f"only to parse the JSON takes {floor_s:.0f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample", type=Path)
    parser.add_argument("--gb", type=float, default=2.0)
    args = parser.parse_args()
    sample_bytes = sum(path.stat().st_size for path in args.sample.rglob("*.jsonl"))
    with tempfile.TemporaryDirectory() as name:
        folder, made = Path(name, "projects"), 0
        print("the example trace,", run(EXAMPLE, 32, Path(name, "floor")), flush=True)
        for size in (args.gb * 1e8, args.gb * 1e9):
            grow(args.sample, folder, range(made, made := round(size / sample_bytes)))
            files = list(folder.rglob("*.jsonl"))
            print(
                f"{sum(path.stat().st_size for path in files) / 1e9:.2f} GB in {len(files):,} files"
            )
            for conc in (32, 256):
                print(" ", run(folder, conc, Path(name, f"run-{made}-{conc}")), flush=True)
            print(" ", read_all(folder), flush=True)


if __name__ == "__main__":
    main()
