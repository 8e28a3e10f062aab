"""Record what a release stores for calibrations, experiments and recordings.

usage: python -m tests.goldens.record_experiments FOLDER, with that release's `treeplay` on PATH
"""

import json
import signal
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.goldens import cases
from tests.goldens.record import write_inputs

RELEASE = ["treeplay"]


def write_recording(folder, name, *flags):
    """Replay the trace through the release's proxy to its simulator."""

    def listening(*words):
        process = subprocess.Popen([*RELEASE, *words], cwd=folder, stdout=subprocess.PIPE)
        return process, process.stdout.readline().split()[-1].decode()

    sim, upstream = listening("sim", "--port", "0", "--instant")
    proxy, url = listening("record", "--upstream", upstream, "--port", "0", "--out", name, *flags)
    with tempfile.TemporaryDirectory() as out:
        load = "--trace trace.jsonl --tokenizer . --once --max-traces 2 --time-scale 0"
        cases.call(RELEASE, f"{load} --max-output 5 --url {url} --out {out}", folder)
    for process in (proxy, sim):
        process.send_signal(signal.SIGINT)
        process.wait()


def _without_owner(member):
    if member.name.endswith("report.html"):
        return None
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


def main(top):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_inputs(RELEASE, folder)
        (folder / "build.sh").write_text(cases.BUILD_SCRIPT)
        for name, flags in cases.EXPERIMENTS.items():
            print(cases.call(RELEASE, f"{flags} --out {name}", folder).stdout)
        write_recording(folder, "hashes.jsonl")
        write_recording(folder, "text.jsonl", "--keep-text")
        expected = {
            "flags": {
                name: cases.flags_of(RELEASE, name, folder) for name in cases.COMMANDS_OF_97B96F4
            },
            "recordings": {
                name: json.loads(cases.call(RELEASE, f"inspect {name} --json", folder).stdout)
                for name in ("hashes.jsonl", "text.jsonl")
            },
        }
        Path(top, "expected.json").write_text(json.dumps(cases.without_wording(expected)) + "\n")
        with tarfile.open(Path(top, "stored.tar.xz"), "w:xz") as archive:
            archive.add(folder, "stored", filter=_without_owner)


if __name__ == "__main__":
    main(*sys.argv[1:])
