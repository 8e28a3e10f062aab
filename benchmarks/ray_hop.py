"""Measure what Ray's hop costs, by sending one load from two local workers and from two nodes.

python -m benchmarks.ray_hop    (as root: the nodes are the tests' network namespaces)
"""

import json
import tempfile
from pathlib import Path

from tests.replay.ray_cluster import ADDRESS, HEAD, cluster
from tests.support import COMMAND, EXAMPLE

LOAD = ["--trace", EXAMPLE, "--conc", 64, "--duration", 10, "--grace", 0, "--workers", 2]


def main() -> None:
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, cluster(Path(folder)) as (head, _):
        simulator = head.start(*COMMAND, "sim", "--host", HEAD, "--ttft-ms", 200)
        url = simulator.stdout.readline().split()[-1]
        print("workers  send lag p50    p99  TTFT p50  clock error (all in ms)")
        for name, flags in [("local", []), ("Ray", ["--ray", ADDRESS])]:
            result = json.loads(head.run(*COMMAND, *LOAD, "--url", url, "--json", *flags))
            lag, ttft = result["client"]["send_lag_ms"], result["ttft_ms"]
            error = max(each.get("clock_error_ms", 0) for each in result["client"]["processes"])
            print(f"{name:7}{lag['p50']:14.1f}{lag['p99']:7.1f}{ttft['p50']:10.1f}{error:13.1f}")


if __name__ == "__main__":
    main()
