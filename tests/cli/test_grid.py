"""Run small grids with real processes: they can be killed, resumed and cut short by a budget."""

import json
import shutil

import pytest

import treeplay as api
from tests.cli.test_faults import wait_for
from tests.cli.test_serve import SIM, scene  # noqa: F401
from tests.support import treeplay

pytestmark = pytest.mark.slow

ORDER = ["a old", "a new", "b old", "b new"]


@pytest.fixture
def grid(scene):  # noqa: F811
    """Give a scene whose recipe notes each launch, and hangs at row b while `hang` exists."""
    _, serve = scene.recipe(f"""
        echo "$MODE $IMAGE" >> {scene.folder}/launches
        [ $MODE = b ] && [ -e {scene.folder}/hang ] && echo loading && sleep 600
        [ $MODE = typo ] && exit 1
        exec {SIM} --port $PORT""")
    top = f'serve = "{serve}"\nisl = 40\nosl = 10\nduration = 1\ncalibrate_for = 1\n'
    rows = [f'[[point]]\nname = "{m}"\nconc = 2\nvary = {{ mode = "{m}" }}\n' for m in "ab"]
    (scene.folder / "grid.toml").write_text(top + "".join(rows))
    (scene.folder / "hang").touch()
    scene.flags = "--config", scene.folder / "grid.toml", "--vary", "image=old,new"
    scene.launches = lambda: (scene.folder / "launches").read_text().splitlines()
    return scene


def test_a_grid_that_is_killed_halfway_resumes_and_repeats_no_finished_point(grid):
    with grid.begin(*grid.flags) as process:
        try:
            wait_for(grid.has("image-old/b_conc-2/server.log", "loading"), limit_s=240)
        finally:
            process.kill()
    finished = {path: path.read_bytes() for path in grid.out.glob("*/a_conc-2/requests.jsonl")}
    assert (len(finished), grid.launches()) == (2, ORDER[:3])

    so_far = treeplay("report", grid.out, "--json")
    assert "not run" in (grid.out / "comparison.md").read_text(), so_far.stderr

    one_row = grid.run(*grid.flags, "--resume", "--row", "a", "--waive", "row=a")
    assert (one_row.returncode, one_row.stdout[:18]) == (3, "Unfinished: 1 of 2"), one_row.stderr

    (grid.folder / "hang").unlink()
    done = grid.run(*grid.flags, "--resume", "--json", "--markdown", grid.folder / "pr.md")
    assert (grid.launches(), grid.processes()) == ([*ORDER[:3], *ORDER[2:]], [])
    assert {path: path.read_bytes() for path in finished} == finished
    points = json.loads(done.stdout)["points"]
    assert [(p["name"], len(p["base"]), len(p["new"])) for p in points] == [
        ("row=a, conc=2", 1, 1),
        ("row=b, conc=2", 1, 1),
    ]
    assert (grid.folder / "pr.md").read_text() == (grid.out / "comparison.md").read_text()

    again = grid.run(*grid.flags, "--resume", "--json")
    assert (again.stdout, len(grid.launches())) == (done.stdout, 5)


def test_a_point_that_the_budget_leaves_out_is_not_called_a_regression_or_a_pass(grid):
    done = grid.run(*grid.flags, "--row", "a", "--waive", "row=a")
    assert done.returncode == 0, done.stderr
    done = grid.run(*grid.flags, "--waive", "row=a", "--resume", "--budget", "15s")
    assert (done.returncode, grid.processes()) == (3, [])
    [row] = [line for line in done.stdout.splitlines() if line.startswith("row=b")]
    assert "not run" in row
    assert "--resume" in done.stdout


def test_a_row_that_never_started_can_be_corrected_and_resumed(grid):
    config = grid.folder / "grid.toml"
    correct = config.read_text()
    config.write_text(correct.replace('mode = "a"', 'mode = "typo"'))
    assert grid.run(*grid.flags, "--row", "a").returncode == 3
    config.write_text(correct)
    done = grid.run(*grid.flags, "--row", "a", "--resume", "--waive", "row=a")
    assert (done.returncode, grid.launches()[2:]) == (0, ORDER[:2]), done.stderr


def test_a_script_that_is_edited_between_the_two_sides_runs_both_again(grid):
    grid.run(*grid.flags, "--row", "a")
    shutil.rmtree(grid.out / "image-new")
    script = grid.folder / "serve.sh"
    script.write_text(script.read_text() + "\n# An edit.\n")
    done = grid.run(*grid.flags, "--row", "a", "--resume", "--json")
    assert grid.launches() == ORDER[:2] * 2
    assert "script" not in {row["kind"] for row in json.loads(done.stdout)["points"][0]["changes"]}


def test_python_runs_a_grid_with_no_sides_as_a_sweep_of_its_rows(tmp_path):
    rows = [
        {"name": "quick", "conc": [1, 2], "sim_args": "--dp-size 1 --step-ms 5"},
        {"name": "slow", "conc": 2, "sim_args": "--dp-size 2 --step-ms 100"},
    ]
    load = {"isl": 40, "osl": 20, "duration": 2, "warmup_requests": 0, "slo": "tpot_p50=25ms"}
    sweep = api.sweep(point=rows, sim=True, gpu_price=3, out=tmp_path, **load)
    found = [(run.config, run.result.settings.conc, run.result.per_gpu.gpus) for run in sweep.runs]
    assert found == [("row=quick", 1, 1), ("row=quick", 2, 1), ("row=slow", 2, 2)]
    assert sweep.comparison is None
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")
    assert "| row=slow | 2 |" in (tmp_path / "sweep.md").read_text()
