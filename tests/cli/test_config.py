"""Test config files, and the values that the flags of sweeps take."""

import pytest

from treeplay.cli.commands.run import build_parser
from treeplay.errors import InputError
from treeplay.experiments import strategies
from treeplay.experiments.config import merge, read_config
from treeplay.experiments.options import Options


def parsed(*argv):
    return vars(build_parser().parse(list(argv)))


@pytest.fixture
def configured(tmp_path):
    def given(text, *argv):
        (tmp_path / "night.toml").write_text(text)
        return merge(read_config(str(tmp_path / "night.toml")), parsed(*argv))

    return given


def test_a_file_holds_any_kind_of_flag(configured):
    text = """
        conc = [1, 8]
        time-scale = 0
        wait_ready = true
        duration = "10m"
        once = false
        fail_fast = false
        url = ["http://a", "http://b"]
        sim_args = ["--dp-size", 2]
        slo = { ttft_p90 = "2s" }
        label = { tp = 8 }
        header = { X-Team = "a: b" }
        extra-body = { stop = ["x"] }
    """
    assert configured(text) == {
        "conc": [1, 8],
        "time_scale": 0,
        "wait_ready": 1800,
        "duration": 600,
        "fail_fast": False,
        "url": ["http://a", "http://b"],
        "sim_args": "--dp-size 2",
        "slo": [("ttft_p90_ms", 2000)],
        "label": [("tp", "8")],
        "header": [("X-Team", "a: b")],
        "extra_body": {"stop": ["x"]},
    }


def test_the_command_line_wins(configured):
    text = 'conc = 8\nsim = true\nsim_args = "--instant"\n[label]\ntp = 8\nimage = "old"'
    given = configured(text, "--conc", "2", "--url", "http://a", "--label", "image=new")
    assert given == {"conc": [2], "url": ["http://a"], "label": [("tp", "8"), ("image", "new")]}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("durration = 5", "durration: no such flag; did you mean duration"),
        ("conc = 0", "conc: .*more than 0"),
        ('once = "no"', "once: write true or false"),
        ("[conc]\na = 1", "conc: write a value"),
        ("\nduration = 10m", "line 2"),
        ("help = true", "command line"),
    ],
)
def test_an_error_names_the_file_and_the_key(configured, text, words):
    with pytest.raises(InputError, match=f"night.toml: .*{words}"):
        configured(text)


@pytest.mark.parametrize(
    ("flag", "text", "values"),
    [
        ("conc", "8:30:8", [8, 16, 24, 30]),
        ("conc", "1:8", [1, 2, 4, 8]),
        ("conc", "1:4:x1.5,100", [1, 2, 3, 4, 100]),
        ("rate", "0.1:0.4:0.1", [0.1, 0.2, 0.3, 0.4]),
    ],
)
def test_steps_run_from_start_to_stop(flag, text, values):
    assert parsed(f"--{flag}", text)[flag] == values


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        *(("90", 90), ("1.5", 1.5), ("1e3", 1000), ("500ms", 0.5), (".5s", 0.5), ("5mins", 300)),
        *(("2 min", 120), ("1h30m", 5400), ("1 hour 30 minutes", 5400)),
    ],
)
def test_a_duration_is_read_as_people_type_it(text, seconds):
    assert parsed("--duration", text)["duration"] == seconds


@pytest.mark.parametrize(
    "text",
    ["1:30", "1h30", "1.5.s", "1.2.3s", "1mo", "5M", "5 ticks", "m", "-5s", "inf", "nan", ""],
)
def test_a_duration_that_is_unclear_is_refused(text):
    with pytest.raises(InputError, match="not a duration"):
        parsed(f"--duration={text}")


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("ttft_p90=2s", ("ttft_p90_ms", 2000)),
        ("P99 TTFT <= 500 ms", ("ttft_p99_ms", 500)),
        ("tpot_ms.p99.9=50", ("tpot_p99.9_ms", 50)),
        ("median-end-to-end:1m", ("e2e_p50_ms", 60000)),
        ("tok/s per user>30", ("tok_s_user_p90", 30)),
    ],
)
def test_a_limit_has_several_spellings(text, limit):
    assert parsed("--slo", text)["slo"] == [limit]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--slo ttft=500", "needs a unit"),
        ("--slo ttft>2s", "an upper limit"),
        ("--slo speed=3", "not a metric"),
        ("--conc 8:1", "does not rise"),
        ("--conc 1:8:x1", "does not rise"),
        ("--conc 1:1M:1", "over 1000 steps"),
        ("--conc 8 --ramp", "needs steps"),
        ("--conc 8 --search", "needs --slo"),
        ("--conc 1,2,4 --search --slo ttft=1s", "LOW,HIGH"),
        ("--resume", "needs --out"),
        ("--conc 1,2 --cache-salt=", "--flush-cache"),
    ],
)
def test_flags_that_make_no_sense_are_refused(flags, words):
    with pytest.raises(InputError, match=words):
        strategies.choose(Options(parsed("--workload", "1k1k", *flags.split())))
