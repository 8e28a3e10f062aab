import json
import shutil
import subprocess
from xml.etree import ElementTree

import pytest

from tests.support import ROOT, need
from tests.verdict.simulated_runs import copy, named, simulate, slower


def verdicts(report):
    return {point["name"]: point["verdict"] for point in report["points"]}


@pytest.mark.parametrize("conc", [1, 4, 64])
def test_ten_seconds_tell_a_slower_server_from_the_same_one(conc, command, tmp_path):
    base, same, slow = (
        simulate(tmp_path / str(seed), seed, slower(by), conc=conc, duration=10.0, time_scale=0.1)
        for seed, by in enumerate((1, 1, 1.1))
    )
    assert command("compare", base, same)[1]["verdict"] in ("unchanged", "too_noisy")
    assert command("compare", base, slow)[1]["verdict"] == "regressed"
    assert command("compare", slow, base)[1]["verdict"] == "improved"


def test_strict_fails_only_what_is_too_noisy(run_of, command):
    runs = run_of("base"), run_of("again")
    assert command("compare", runs[0], runs[0], "--strict")[0] == 0
    assert command("compare", *runs, "--throughput-threshold", "0.2%")[0] == 0
    assert command("compare", *runs, "--throughput-threshold", "0.2%", "--strict")[0] == 1


def test_a_wider_threshold_lets_a_slowdown_pass(run_of, command):
    flags = "--throughput-threshold", "20%", "--latency-threshold", "30%"
    assert command("compare", run_of("base"), run_of("step_time"), *flags)[0] == 0


def test_repeated_baselines_give_the_nightly_noise(run_of, command, tmp_path):
    for seed, by in enumerate((0.93, 1.0, 1.06)):
        simulate(tmp_path / str(seed), seed, slower(by), label={"date": str(seed)})
    new = run_of("step_time")
    code, report = command("compare", tmp_path, new)
    assert (code, report["verdict"], report["notes"]) == (3, "too_noisy", [])
    code, report = command("compare", run_of("base"), run_of("again"), new)
    assert (code, report["notes"]) == (1, [])
    assert (
        "noise between launches is assumed"
        in command("compare", run_of("base"), new)[1]["notes"][0]
    )


def test_failures_are_a_regression_even_if_the_rest_is_as_fast(run_of, command, tmp_path):
    new = copy(run_of("base"), tmp_path / "new")
    records = [json.loads(line) for line in (new / "requests.jsonl").read_text().splitlines()]
    for record in records[::25]:
        record["outcome"] = "failed"
    (new / "requests.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    (new / "result.json").unlink()
    code, report = command("compare", run_of("base"), new)
    failures = named(report["points"][0]["metrics"], "failure_rate")
    assert (code, failures["verdict"]) == (1, "regressed")
    assert failures["change"] == pytest.approx(0.04, abs=0.005)


@pytest.mark.parametrize("images", [("a1", "a1", "a2", "a2"), ("a1", "b1", "a2", "b1")])
def test_configurations_are_matched_though_their_image_changed(images, run_of, command, tmp_path):
    places = ("base/x", "base/y", "new/y", "new/x")
    for place, tp, image in zip(places, "4848", images, strict=True):
        run = run_of("step_time" if place == "new/y" else "base")
        copy(run, tmp_path / place, labels={"tp": tp, "image": image})
    _, report = command("compare", tmp_path / "base", tmp_path / "new")
    assert verdicts(report) == {"tp=4, conc=64": "regressed", "tp=8, conc=64": "unchanged"}
    labels = [c for c in report["points"][0]["changes"] if c["kind"] == "label"]
    assert [(c["key"], c["base"], c["new"]) for c in labels] == [("image", "a1", "a2")]


@pytest.mark.parametrize(
    ("lost", "problem"),
    [
        (None, "missing in NEW"),
        ({"valid": False, "invalid_reasons": ["it stalled"]}, "invalid in NEW: it stalled"),
        (
            {"workload__fingerprint": None, "invalid_reasons": ["no server"]},
            "failed in NEW: no server",
        ),
    ],
)
def test_a_missing_or_failed_point_is_a_regression_unless_waived(
    lost, problem, run_of, command, tmp_path
):
    base, new = tmp_path / "base", tmp_path / "new"
    for place, conc in ((base / "64", 64), (base / "128", 128), (new / "64", 64)):
        copy(run_of("base"), place, settings__conc=conc)
    if lost:
        copy(run_of("base"), new / "128", settings__conc=128, **lost)
    code, report = command("compare", base, new)
    assert (code, report["points"][1]["problem"]) == (1, problem)
    waived = [command("compare", base, new, "--waive", w)[0] for w in ("128", "conc=1*", "64")]
    assert waived == [0, 0, 1]
    assert command("compare", new, base)[0] == 0


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"workload__parts__seed": 7}, "--seed is 42 against 7"),
        ({"workload__parts__trace": "0"}, "the content of --trace"),
        ({"settings__conc": 8}, "BASE has conc=64 and NEW has conc=8"),
        ({"simulated": False}, "one is simulated and the other is real"),
    ],
)
def test_another_workload_is_refused_by_name(change, words, run_of, command, tmp_path):
    new = copy(run_of("base"), tmp_path / "new", **change)
    code, error = command("compare", run_of("base"), new)
    assert code == 2
    assert words in error


@pytest.mark.parametrize(("burstiness", "is_refused"), [(0.25, False), (0.5, True)])
def test_a_run_stored_before_a_flag_existed_had_its_default(
    burstiness, is_refused, run_of, command, tmp_path
):
    parts = json.loads((run_of("base") / "result.json").read_text())["workload"]["parts"]
    del parts["burstiness"]
    old = copy(run_of("base"), tmp_path / "old", workload__parts=parts)
    new = copy(run_of("base"), tmp_path / "new", workload__parts__burstiness=burstiness)
    code, output = command("compare", old, new, text=True)
    assert (code == 2) == is_refused == ("--burstiness is 0.25 against 0.5" in output)


def test_equal_settings_that_sent_other_requests_are_refused(run_of, command, tmp_path):
    other = simulate(tmp_path / "other", 0, max_output=5)
    new = copy(other, tmp_path / "new", workload__parts__max_output=None)
    code, error = command("compare", run_of("base"), new)
    assert code == 2
    assert "output tokens against 5" in error


def test_reports_keep_a_label_as_text_and_leave_the_runs_alone(run_of, command, tmp_path):
    label = "<img src=x>|[a](b)\n# \x1b[31m"
    new = copy(run_of("step_time"), tmp_path / "new", labels={"image": label})
    before, summary = sorted(new.iterdir()), tmp_path / "summary.md"
    summary.write_text("an earlier step\n")
    flags = "--out", tmp_path / "out", "--markdown", summary
    code, text = command("compare", run_of("base"), new, *flags, text=True)
    assert (code, sorted(new.iterdir())) == (1, before)
    assert "\x1b" not in text
    assert summary.read_text().startswith("an earlier step\n### Regressed")
    assert r"&lt;img src=x>\|\[a\](b) \#" in summary.read_text()
    assert "<img src=x>" not in (tmp_path / "out" / "comparison.html").read_text()
    suite = ElementTree.parse(tmp_path / "out" / "comparison.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("1", "1")
    assert "Decode step time" in suite.find("testcase/failure").text


def test_the_example_workflow_passes_actionlint():
    actionlint = need(shutil.which("actionlint"), "actionlint")
    done = subprocess.run([actionlint, ROOT / "examples" / "nightly.yml"], capture_output=True)
    assert done.returncode == 0, done.stdout.decode()


@pytest.mark.parametrize(
    ("found", "verdict"), [(26, "improved"), (22, "unchanged"), (16, "regressed")]
)
def test_of_two_searches_the_answers_are_compared(found, verdict, run_of, command, tmp_path):
    for name, conc in (("base", 22), ("new", found)):
        copy(run_of("base"), tmp_path / name / "shared")
        copy(run_of("base"), tmp_path / name / "own", settings__conc=conc)
        search = {"conc": conc, "missed_at": conc + 1, "finished": True}
        sweep = {"schema_version": 1, "search": search}
        (tmp_path / name / "sweep.json").write_text(json.dumps(sweep))
    assert command("compare", tmp_path / "base", tmp_path / "new")[1]["verdict"] == verdict
