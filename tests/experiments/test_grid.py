"""Test how a config file's rows become runs. No server is started."""

import json

import pytest

import treeplay as api
from tests.support import in_process
from treeplay.experiments.config import read_table
from treeplay.experiments.grid import read_options
from treeplay.experiments.options import OPTIONS
from treeplay.experiments.strategies.rows import Rows

TOP = 'serve = "touch started {port} {image} {mode}"\nworkload = "1k1k"\nduration = 60\n'
TP = '[[point]]\nname = "tp8"\nconc = [1, 4]\nvary = { mode = "tp" }\n'
DP = '[[point]]\nname = "dp"\nconc = 64\nduration = 30\nvary = { mode = "dp" }\n'


@pytest.fixture
def grid(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(text, *flags, encoding="utf-8", sides="image=old,new"):
        (tmp_path / "grid.toml").write_text(text, encoding=encoding)
        done = in_process("--config", "grid.toml", "--vary", sides, *flags)
        assert [path.name for path in tmp_path.iterdir()] == ["grid.toml"]
        return done

    return run


def launches(done):
    """Return each launch's row and its concurrency, and the last two words of its command."""
    lines = [line.split() for line in done.stdout.splitlines() if "touch started" in line]
    return [" ".join([words[0], words[2], *words[-2:]]) for words in lines]


def test_each_point_runs_on_the_old_image_and_then_on_the_new(grid):
    done = grid(TOP + TP + DP, "--dry-run")
    assert launches(done) == [
        *("tp8: CONC=1 old tp", "tp8: CONC=1 new tp"),
        *("tp8: CONC=4 old tp", "tp8: CONC=4 new tp"),
        *("dp: CONC=64 old dp", "dp: CONC=64 new dp"),
    ]
    assert "add up to 5 min" in done.stdout  # Four windows take 60 s, and two take 30 s.


def test_a_file_that_was_saved_on_windows_gives_the_same_grid(grid):
    text = TOP + TP + DP
    saved = grid(text.replace("\n", "\r\n"), "--dry-run", encoding="utf-8-sig")
    assert launches(saved) == launches(grid(text, "--dry-run")) != []


def test_the_command_line_picks_rows_and_wins_over_them(grid):
    done = grid(TOP + TP + DP, "--dry-run", "--row", "dp", "--conc", 8)
    assert launches(done) == ["dp: CONC=8 old dp", "dp: CONC=8 new dp"]


def test_a_row_may_sweep_values_of_its_own(grid):
    done = grid(TOP + DP.replace('"dp" }', '["a", "b"] }'), "--dry-run")
    assert [line[-5:] for line in launches(done)] == ["old a", "new a", "old b", "new b"]


def test_a_file_may_bound_the_calibration_that_the_comparison_implies(grid):
    assert grid("calibrate_for = 5\n" + TOP + DP, "--dry-run").returncode == 0


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("conc = 64", "conk = 64", "conk"),
        ("conc = 64", 'conc = 64\nmode = "ep"', "goes in vary = {"),
        ("conc = 64", "conc = -1", "conc"),
        ("conc = 64", 'conc = 64\ntrace = "absent.jsonl"', "absent.jsonl"),
        ("conc = 64", 'conc = 64\nout = "here"', "out applies to all rows"),
        ("conc = 64", "conc = 64\nonce = true", "exclude each other"),
        ("conc = 64", 'conc = 64\nserve = "no-such-program {image} {mode}"', "no-such-program"),
        ("conc = 64", 'conc = 64\nlabel = { row = "a" }', "holds the row's name"),
        ('vary = { mode = "dp" }', "", "{mode}"),
    ],
)
def test_a_mistake_in_the_last_row_names_it_before_any_server_starts(grid, old, new, words):
    done = grid(TOP + TP + DP.replace(old, new))
    assert done.returncode == 2
    assert done.stderr.startswith('treeplay: grid.toml:8: row "dp": ')
    assert words in done.stderr


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (TP + TP, (), 'grid.toml:8: row "tp8": an earlier row has this name'),
        (TP + "[[point]]\nconc = 2\n", (), "grid.toml:8: row 2 needs a name"),
        (TP.replace("[[point]]", "[point]"), (), "begin each with [[point]]"),
        (TP.replace("[[point]]", "[[points]]"), (), "begin each row of a grid with [[point]]"),
        (TP + DP, ("--row", "ep"), "there is no such row; the rows are tp8, dp"),
    ],
)
def test_a_row_that_cannot_be_named_is_refused(grid, text, flags, message):
    done = grid(TOP + text, *flags)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


def test_an_experiment_takes_one_row(tmp_path):
    (tmp_path / "grid.toml").write_text(TOP + TP + DP)
    flags = "ab", "--config", tmp_path / "grid.toml", "--vary", "image=old,new", "--dry-run"
    assert "give --row and one of tp8, dp" in in_process(*flags).stderr
    done = in_process(*flags, "--row", "dp", "--json")
    assert [point["conc"] for point in json.loads(done.stdout)["points"]] == [64]


def test_a_mistake_in_a_python_row_names_it(tmp_path):
    rows = [{"name": "small", "conc": 1}, {"name": "large", "conc": "many"}]
    with pytest.raises(api.InputError, match='row "large": conc'):
        api.sweep(point=rows, workload="1k1k", sim=True, out=tmp_path / "out")


def test_a_value_that_only_one_row_lacks_gets_a_warning(grid):
    done = grid(TOP.replace(" {mode}", "") + TP + DP.replace("{ mode", "{ mdoe"), "--dry-run")
    assert 'row "dp": vary has no mode, which another row sets' in done.stderr


def test_a_row_with_no_load_is_shown_with_its_one_session(grid):
    done = grid(TOP + DP.replace("conc = 64\n", ""), "--dry-run")
    assert launches(done) == ["dp: CONC=1 old dp", "dp: CONC=1 new dp"]


def test_a_row_cannot_swap_the_two_sides(tmp_path):
    swapped = DP.replace("{ mode", '{ image = ["new", "old"], mode')
    (tmp_path / "g.toml").write_text(TOP + 'vary = { image = ["old", "new"] }\n' + TP + swapped)
    done = in_process("--config", tmp_path / "g.toml", "--dry-run")
    assert (done.returncode, 'row "dp": all rows share the two' in done.stderr) == (2, True)


def test_a_gate_with_nothing_to_compare_is_refused(grid):
    done = grid(TOP + TP, "--dry-run", "--strict", sides="image=new")
    assert (done.returncode, "--strict needs two sides" in done.stderr) == (2, True)


def test_rows_with_similar_names_keep_their_own_folders_when_run_alone():
    def folders(name):
        options = read_options(
            read_table(OPTIONS, {"workload": "1k1k", "conc": 1, "point": [{"name": name}]})
        )
        return Rows.from_options(options).points[0]

    tail = "-dsr1-fp8-tp8-dp-attention-hicache-mtp-long-context"
    names = ["tp8-mtp", "tp8 mtp", f"b200{tail}", f"h200{tail}"]
    assert len(set(map(folders, names))) == 4
    assert folders("tp8-mtp").startswith("tp8-mtp_conc-")
