"""Read a torch profile of 1 GB with `treeplay kernels`, and with the standard library's parser.

usage: python -m benchmarks.large_profile
"""

import gzip
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.meter import BENCH, print_table

SMALL = Path(__file__).parents[1] / "tests/captures/profiles/same-3.prefill-8192.trace.json.gz"
TARGET_BYTES = 10**9
LOAD_WHOLE = "import gzip, json, sys; json.load(gzip.open(sys.argv[1]))"


def write_large(path: Path) -> None:
    """Repeat a real profile's events, a second later each time."""
    events = json.loads(gzip.decompress(SMALL.read_bytes()))["traceEvents"]
    with gzip.open(path, "wb", compresslevel=1) as file:
        separator = b'{"traceEvents": ['
        while file.tell() < TARGET_BYTES:
            for event in events:
                event["ts"] += 10**6
                if "correlation" in event.get("args", ()):
                    event["args"]["correlation"] += 10**6
            file.write(separator + json.dumps(events).encode()[1:-1])
            separator = b","
        file.write(b"]}")


def measure(*args: object) -> list[str]:
    process = subprocess.Popen([sys.executable, *map(str, args)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return [f"{usage.ru_utime + usage.ru_stime:.1f}", f"{usage.ru_maxrss / 1024:,.0f}"]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_large(large := Path(folder, "large.json.gz"))
        print_table(
            [
                ["reader", "CPU s", "peak MB"],
                ["treeplay, a small profile", *measure(BENCH, "kernels", SMALL, SMALL)],
                ["treeplay, 1 GB", *measure(BENCH, "kernels", SMALL, large)],
                ["json.load, 1 GB", *measure("-c", LOAD_WHOLE, large)],
            ]
        )


if __name__ == "__main__":
    main()
