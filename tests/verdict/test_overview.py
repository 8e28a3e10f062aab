"""Test what a comparison of many points says first, as it is pasted into a pull request."""

import json
import re

import pytest

from tests.support import in_process
from tests.verdict.simulated_runs import copy, simulate, slower

# SGLang's own wording for a variable that it no longer reads is of this kind, and as long.
WARNING = (
    "SGLANG_FUSED_MOE is deprecated and will be removed in a future release. "
    + "It has no effect on this version of the server, whatever its value is. " * 3
    + "Please use '--moe-runner-backend triton' instead."
)
ROWS = {
    "tp8": {"tp_size": 8, "enable_hierarchical_cache": False, "enable_dp_attention": False},
    "dp": {"tp_size": 4, "enable_hierarchical_cache": False, "enable_dp_attention": True},
    "tp-hicache": {"tp_size": 8, "enable_hierarchical_cache": True, "enable_dp_attention": False},
    "dp-hicache": {"tp_size": 4, "enable_hierarchical_cache": True, "enable_dp_attention": True},
}
DEFAULTS = {f"a_default_{n}": 1 for n in range(8)} | {"hicache_io_backend": "kernel"}


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    """Compare 4 rows at 3 loads. The new image changes 9 defaults, and slows HiCache by 10%."""
    top = tmp_path_factory.mktemp("grid")
    load = {"conc": 16, "duration": 20, "slo": {"tok_s_user_p90": 5}, "gpu_price": 2}
    speeds = {"base": {}, "same": {}, "slow": slower(1.1)}
    runs = {
        name: simulate(top / name, seed, speed | {"step_jitter": 0.01}, {"dp_size": 1}, **load)
        for seed, (name, speed) in enumerate(speeds.items())
    }
    for row, flags in ROWS.items():
        is_hit = flags["enable_hierarchical_cache"]
        kinds = [{"text": "something else looks slow", "count": 9}]
        kinds += [{"text": WARNING, "count": 1}] * is_hit
        sides = {
            "old": (runs["base"], DEFAULTS, []),
            "new": (runs["slow" if is_hit else "same"], dict.fromkeys(DEFAULTS, 2), kinds),
        }
        for side, (run, defaults, warnings) in sides.items():
            log = {"lines": 99, "warnings": sum(k["count"] for k in warnings), "kinds": warnings}
            for conc in (8, 16, 32):
                changes = {"labels": {"row": row, "image": side}, "settings__conc": conc}
                changes |= {"server__flags": flags | defaults, "server_log": log}
                copy(run, top / side / f"{row}-{conc}", **changes)
    done = in_process("compare", top / "old", top / "new", "--out", top / "out")
    assert done.returncode == 1, done.stderr
    return top / "out"


def lead_of(out):
    lines = json.loads((out / "comparison.json").read_text())["lead"]
    return dict(line.split(": ", 1) for line in lines)


def test_twelve_points_fit_one_screen_and_the_rest_is_folded(compared):
    shown, _, folded = (compared / "comparison.md").read_text().partition("<details>")
    rows = [line.split(" | ") for line in shown.splitlines() if ", conc=" in line[:30]]
    assert shown.startswith("### Regressed") and len(shown.splitlines()) <= 35
    assert len(rows) == 12
    assert [row[-1].startswith("regressed") for row in rows] == ["hicache" in r[0] for r in rows]
    assert folded.strip().endswith("</details>")
    assert len(shown + folded) < 65_536  # GitHub refuses a longer comment.


def test_it_names_the_one_feature_that_the_regressed_rows_share(compared):
    lead = lead_of(compared)
    assert set(re.findall(r"row=([\w-]+)", lead["Where"])) == {"tp-hicache", "dp-hicache"}
    assert set(re.findall(r"row=([\w-]+) did not move", lead["Elsewhere"])) == {"tp8", "dp"}
    assert re.findall(r"flag (\S+),", lead["In common"]) == ["enable_hierarchical_cache=true"]


def test_the_flag_of_that_feature_comes_first_and_its_warning_is_whole(compared):
    lead = lead_of(compared)
    assert lead["Changed"].startswith("flag hicache_io_backend: ")
    assert lead["New warning"] == f'"{WARNING}"'


def test_the_page_opens_the_same_way_with_a_link_to_each_point(compared):
    page = (compared / "comparison.html").read_text()
    links = re.findall(r'href="#(point-[^"]+)"', page)
    assert len(links) == 12 and all(f'id="{link}"' in page for link in links)
    assert page.index("In common") < page.index(links[0]) < page.index("Output tok/s per GPU")


@pytest.mark.parametrize("name", ["comparison.png", "comparison-total.png"])
def test_the_chart_is_saved_as_an_image(compared, name):
    assert (compared / name).read_bytes().startswith(b"\x89PNG")
