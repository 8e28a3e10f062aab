"""Record the goldens of a release: python -m tests.goldens.record FOLDER ITS_TREEPLAY_COMMAND"""

import json
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.goldens import cases
from tests.replay.scripted import WORD_TOKENIZER


def write_inputs(command, folder):
    shape = "--max-context 3k --turns 4 --subagents 1 --subagent-turns 2 --first-prompt 300"
    cases.call(command, f"synth --out trace.jsonl --sessions 6 {shape} --growth 80", folder)
    turns = ["Name a café.", "Le Procope.", 'Why "Procope"?\n', "After its founder."]
    chat = [{"from": ("human", "gpt")[n % 2], "value": text} for n, text in enumerate(turns)]
    arrivals = [
        {"timestamp": 700 * n, "input_length": 600, "output_length": 5, "hash_ids": [n % 2, n + 2]}
        for n in range(5)
    ]
    files = {
        "tokenizer.json": json.dumps(WORD_TOKENIZER),
        "chats.jsonl": "".join(json.dumps({"id": n, "conversations": chat}) + "\n" for n in "ab"),
        "arrivals.jsonl": "".join(json.dumps(row) + "\n" for row in arrivals),
        "words.txt": " ".join(f"word{n * 7 % 90}é" for n in range(300)),
        "server.env": "export SGLANG_FAST=1\nNOTE='two words'\nHF_TOKEN=hf_golden_value\n",
        "flags.toml": 'conc = 1\n[label]\ntp = 2\n[slo]\ntpot_p50 = "1s"\n',
    }
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")


def stop(command, flags, folder, records, number):
    with subprocess.Popen([*command, *shlex.split(flags)], cwd=folder) as process:
        while not ((folder / records).exists() and (folder / records).stat().st_size):
            time.sleep(0.02)
        time.sleep(1.3)
        process.send_signal(number)


def write_runs(command, folder):
    runs = {"run": cases.night(), "ramp": cases.RAMP, "search": cases.SEARCH}
    runs["no-server"] = "--isl 9 --osl 9 --conc 1,2 --url 127.0.0.1:{} --wait-ready 0.1"
    for number, step_ms in enumerate((10, 10, 14, 14), 1):
        runs[f"nights/0{number}"] = f"{cases.night(step_ms)} --label image=v{step_ms}"
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for name, flags in runs.items():
            cases.call(command, f"{flags.format(unused.getsockname()[1])} --out {name}", folder)
    interrupted = "sweep/conc-2/requests.jsonl"
    stop(command, f"{cases.SWEEP} --out sweep", folder, interrupted, signal.SIGINT)
    stop(command, f"{cases.KILLED} --out killed", folder, "killed/requests.jsonl", signal.SIGKILL)
    for large in [*folder.rglob("report.html"), *folder.rglob(".reserve")]:
        large.unlink()


def main(top, *command):
    stored, expected = Path(top, "stored"), Path(top, "expected")
    stored.mkdir(parents=True)
    expected.mkdir()
    write_inputs(command, stored)
    write_runs(command, stored)

    def keep(name, value):
        (expected / f"{name}.json").write_text(json.dumps(value) + "\n")

    keep("flags", {name: cases.flags_of(command, name, stored) for name in cases.COMMANDS})
    for ask, names in ((cases.answer, cases.ANSWERS), (cases.requests, cases.REQUESTS)):
        for name in names:
            with tempfile.TemporaryDirectory() as copy:
                shutil.copytree(stored, copy, dirs_exist_ok=True)
                keep(name, ask(command, name, Path(copy)))


if __name__ == "__main__":
    main(*sys.argv[1:])
