"""A nightly gate fails closed, raises no false alarm and invents no number. Runs are simulated."""

import json
import shutil
from dataclasses import replace

import pytest
from pytest import approx

import treeplay
from tests.verdict.simulated_runs import copy, named, simulate, slower
from treeplay.sim.batch import BatchedRank, Stepper
from treeplay.store.result import StalledRequests

ONE_RANK = {"engine": {"dp_size": 1}, "conc": 16}
STEADY = {"step_jitter": 0.02, "start_jitter": 0.003}
CALIBRATED = ONE_RANK | {"conc": 8, "duration": 30.0, "calibrate": True, "calibrate_for": 20.0}
OUT_OF_MEMORY = {
    "workload__fingerprint": None,
    "valid": False,
    "invalid_reasons": ["out of memory"],
}
DAY_S = 86_400


@pytest.fixture
def slow_steps(monkeypatch):
    """Give the simulator a fault: `step_ns(seconds, usual_ns, rank)` is a step's time."""

    def install(step_ns):
        usual = BatchedRank.step_ns

        def faulty(rank):
            return step_ns(rank._stepper._clock.now_ns() / 1e9, usual(rank), rank)

        monkeypatch.setattr(BatchedRank, "step_ns", faulty)

    return install


def test_a_server_that_freezes_for_three_seconds_in_a_hundred_has_regressed(monkeypatch, tmp_path):
    """The calibration is over before the first freeze."""
    start_pass = Stepper._start_pass

    def start_late(stepper):
        if stepper._due_ns > 100e9 and stepper._due_ns % 100e9 < 3e9:
            stepper._due_ns += round(3e9 - stepper._due_ns % 100e9)
        start_pass(stepper)

    load = ONE_RANK | {"duration": 310.0, "calibrate": True, "calibrate_for": 20.0}
    base = simulate(tmp_path / "base", 1, STEADY, **load)
    monkeypatch.setattr(Stepper, "_start_pass", start_late)
    [point] = treeplay.compare(base, simulate(tmp_path / "new", 2, STEADY, **load)).points
    assert (point.verdict, point.cause.blamed) == ("regressed", ["stalls"])


def test_a_slowdown_in_the_last_minute_does_not_excuse_itself(slow_steps, tmp_path):
    """Steps take 30% longer for a fifth of the run, which is 6% on average."""
    base = simulate(tmp_path / "base", 1, STEADY, **ONE_RANK, duration=300.0)
    slow_steps(lambda seconds, usual_ns, _: usual_ns * (1.3 if seconds > 240 else 1))
    new = simulate(tmp_path / "new", 2, STEADY, **ONE_RANK, duration=300.0)
    [point] = treeplay.compare(base, new).to_dict()["points"]
    assert (point["verdict"], point["cause"]["blamed"]) == ("regressed", ["step_time"])
    assert named(point["metrics"], "token_time")["change"] == approx(0.06, abs=0.015)


def test_a_slowdown_at_batches_that_no_microbenchmark_covers_still_has_its_cause(
    slow_steps, tmp_path
):
    load = ONE_RANK | {"conc": 32, "duration": 60.0, "calibrate": True, "calibrate_for": 20.0}
    base = simulate(tmp_path / "base", 1, STEADY, **load)
    timed = {step.batch for step in treeplay.open_run(base).result.calibration.all_steps}
    slow_steps(lambda _, usual_ns, rank: usual_ns * (1 if len(rank._decoding) in timed else 1.3))
    [point] = treeplay.compare(base, simulate(tmp_path / "new", 2, STEADY, **load)).points
    assert (point.verdict, point.cause.blamed) == ("regressed", ["step_time"])


@pytest.mark.parametrize("count", [2, 40])
@pytest.mark.parametrize("kind", ["stalled", "were shorter than requested"])
def test_hung_and_cut_off_replies_never_pass_unseen(kind, count, run_of, command, tmp_path):
    fault = {"tokens__short_replies": count}
    if kind == "stalled":
        fault = {"stalled": StalledRequests(count, 0, 0.0)}
    code, report = command(
        "compare", run_of("base"), copy(run_of("base"), tmp_path / "new", **fault)
    )
    assert f"{count} {kind}; the baseline had 0" in report["lead"][-1]
    assert code == (1 if count == 40 else 0)


def test_another_model_behind_the_same_gateway_is_listed_as_a_change(run_of, tmp_path):
    base = run_of("base")
    settings = replace(treeplay.open_run(base).result.settings, model="other")
    [point] = treeplay.compare(base, copy(base, tmp_path / "new", settings=settings)).points
    assert [(change.key, change.new) for change in point.changes] == [("model", "other")]


def test_a_lower_fixed_cost_of_prefill_is_no_loss_and_a_higher_one_is_not_the_front_end(tmp_path):
    load = CALIBRATED | {"duration": 120.0}
    slow = simulate(tmp_path / "slow", 1, STEADY | {"prefill_launch_ms": 80}, **load)
    quick = simulate(tmp_path / "quick", 2, STEADY, **load)
    assert treeplay.compare(slow, quick).verdict == "improved"
    [point] = treeplay.compare(quick, slow).points
    assert point.verdict == "regressed" and set(point.cause.blamed) <= {"prefill_speed"}


@pytest.mark.slow
def test_launches_that_vary_by_one_percent_need_several_baselines_and_one_says_so(tmp_path):
    noisy = STEADY | {"start_jitter": 0.01}
    runs = [simulate(tmp_path / str(at), 50 + at, noisy, **CALIBRATED) for at in range(18)]
    verdicts = [treeplay.compare(runs[at - 5 : at], runs[at]).verdict for at in range(5, 18)]
    assert verdicts.count("regressed") + verdicts.count("improved") <= 1
    assert "is assumed: 0.25% of GPU time" in treeplay.compare(*runs[:2]).notes[0]


def test_a_loss_that_is_past_its_threshold_but_not_significant_asks_for_another_run(
    command, tmp_path
):
    """With this prior, 1.1% is 2.6 standard errors; a gain of that size needs no second run."""
    base, new = (
        simulate(tmp_path / str(by), 1, slower(by) | {"step_jitter": 0}, **CALIBRATED)
        for by in (1, 1.0105)
    )
    out = tmp_path / ".out"
    code, report = command("compare", base, new, "--out", out)
    assert (code, report["verdict"], report["points"][0]["needs_rerun"]) == (3, "too_noisy", True)
    assert 'errors="1"' in (out / "comparison.xml").read_text()
    assert command("compare", base, new, "--strict")[0] == 1
    assert command("compare", new, base)[0] == 0
    assert command("history", tmp_path)[0] == 3


def test_a_run_that_the_client_limited_has_no_answer(run_of, command, tmp_path):
    limited = {
        "invalid_reasons": ["the client limited it"],
        "invalid_reason_codes": ["client_limited"],
    }
    base = copy(run_of("base"), tmp_path / "1")
    new = copy(run_of("again"), tmp_path / "2", valid=False, **limited)
    for args in (("compare", base, new), ("compare", base, new, "--strict"), ("history", tmp_path)):
        code, report = command(*args)
        assert (code, report["points"][0]["problem_code"]) == (3, "client_limited")


def sweep(folder, run, day=0):
    copy(run, folder / "64", window__start_unix=day * DAY_S)
    copy(run, folder / "128", settings__conc=128, window__start_unix=day * DAY_S, **OUT_OF_MEMORY)
    return folder


def test_a_point_that_fails_every_night_is_not_unchanged(run_of, command, tmp_path):
    nights = [sweep(tmp_path / str(day), run_of("base"), day) for day in range(3)]
    for args in (("compare", *nights), ("history", tmp_path)):
        code, report = command(*args)
        assert code == 1 and "conc=128, failed" in report["lead"][0]
        assert command(*args, "--waive", 128)[0] == 0


def test_a_failed_point_does_not_hide_a_slow_one(run_of, command, tmp_path):
    base, new = sweep(tmp_path / "1", run_of("base")), sweep(tmp_path / "2", run_of("step_time"), 1)
    for args in (("compare", base, new), ("history", tmp_path)):
        lead = "\n".join(command(*args)[1]["lead"])
        assert "at conc=64, decode" in lead and "Decode step time at equal load rose by 7." in lead
        assert "enable_w4a4_mxfp4_megamoe" in lead and "conc=128: failed" in lead


@pytest.fixture(scope="module")
def night_of(tmp_path_factory):
    """Write calibrated nights, each on its own launch and with its step time scaled by a factor."""
    folder, made = tmp_path_factory.mktemp("levels"), {}

    def write(nights, factors, first=0):
        for day, factor in enumerate(factors, first):
            if (key := (factor, day % 3)) not in made:
                speed = STEADY | slower(factor)
                made[key] = simulate(folder / str(len(made)), len(made) + 1, speed, **CALIBRATED)
            when = {"window__start_unix": day * DAY_S, "server_metrics__start_id": str(day)}
            copy(made[key], nights / f"n{day:02}", **when)

    return write


def events_in(report):
    return [(event.night, event.verdict) for event in report.points[0].events]


def test_history_reports_only_changes_between_nights_that_ran(night_of, tmp_path):
    night_of(tmp_path, [1] * 11 + [1.15, 1, 1.15])
    report = treeplay.history(tmp_path)
    assert events_in(report) == [("n11", "regressed"), ("n12", "improved"), ("n13", "regressed")]
    changes = [event.change for event in report.points[0].events]
    assert changes == approx([0.15, 1 / 1.15 - 1, 0.15], abs=0.015)


def test_history_dates_both_of_two_regressions(night_of, tmp_path):
    night_of(tmp_path, [1] * 4 + [1.15] * 3 + [1.3] * 3)
    report = treeplay.history(tmp_path)
    assert events_in(report) == [("n04", "regressed"), ("n07", "regressed")]
    assert "on n04 and " in report.lead[0] and "on n07" in report.lead[0]


@pytest.mark.parametrize(
    "factors",
    [
        [1, 1, 1, 1.1, 1.15, 1.06, 1.3, 1.1, 1.15, 1.06, 1.15, 1.1],
        [1] * 5 + [1.3, 1] * 3 + [1.3] + [1.06] * 4,
        [1, 1.03, 1.06, 1.1, 1.15],
    ],
    ids=["erratic", "after spikes", "slower every night"],
)
def test_slow_nights_do_not_excuse_themselves_as_noise(factors, night_of, tmp_path):
    night_of(tmp_path, factors)
    assert treeplay.history(tmp_path).exit_code() == 1


def test_a_partial_repair_is_reported_with_its_loss_and_a_whole_one_is_no_gain(night_of, tmp_path):
    night_of(tmp_path / "partial", [1] * 4 + [1.3] * 3 + [1.06] * 3)
    lead = treeplay.history(tmp_path / "partial").lead
    assert "on n04 and " in lead[0] and "on n07" in lead[0] and "--accept n07" in lead[-1]
    night_of(tmp_path / "gain", [1.06] * 4 + [1.15] * 2 + [1.06] * 3 + [1] * 3)
    lead = treeplay.history(tmp_path / "gain").lead
    assert lead[0].startswith("Improved") and "n09" in lead[0] and "n06" not in lead[0]


def test_a_night_accepts_nothing_of_a_point_that_it_lacks(run_of, tmp_path):
    tok_s = json.loads((run_of("base") / "result.json").read_text())["output_tok_s"]
    for day, shares in enumerate([{4: 1, 8: 1}] * 3 + [{4: 1}] + [{4: 1, 8: 0.8}] * 2 + [{4: 1}]):
        for conc, share in shares.items():
            changes = {"settings__conc": conc, "output_tok_s": share * tok_s}
            path = tmp_path / (".n6" if day == 6 else f"n{day}") / f"c{conc}"
            copy(run_of("base"), path, records=False, window__start_unix=day * DAY_S, **changes)
    assert treeplay.history(tmp_path, accept="n3", reason="why").exit_code() == 1

    (tmp_path / ".n6").rename(tmp_path / "n6")
    report = treeplay.history(tmp_path, accept="n6", reason="one point is enough")
    assert report.exit_code() == 0 and "conc=8 has not run since" in report.notes[0]


def test_a_deleted_night_is_not_named_as_the_baseline(night_of, tmp_path):
    night_of(tmp_path, [1] * 4)
    treeplay.history(tmp_path, accept="n01", reason="why")
    shutil.rmtree(tmp_path / "n01")
    assert "The accepted night n01 is gone" in treeplay.history(tmp_path).lead[1]


def test_requests_that_changed_their_sizes_must_be_accepted(night_of, command, tmp_path):
    night_of(tmp_path, [1, 1])
    simulate(tmp_path / "n02", 9, STEADY, **CALIBRATED, max_output=20)
    stored = json.loads((file := tmp_path / "n02/result.json").read_text())
    stored["workload"] = json.loads((tmp_path / "n01/result.json").read_text())["workload"]
    file.write_text(json.dumps(stored))
    code, error = command("history", tmp_path)
    assert code == 2 and "output tokens against" in error and "--accept n02 " in error
    assert command("history", tmp_path, "--accept", "n02", "--reason", "shorter")[0] == 0


def test_a_failed_calibration_has_no_answer_even_where_the_rest_is_noisy(night_of, tmp_path):
    night_of(tmp_path, [1, 1])
    new = copy(tmp_path / "n01", tmp_path / "new", records=False, calibration__problem="refused")
    report = treeplay.compare(tmp_path / "n00", new)
    assert report.exit_code() == 3 and "failed: refused" in report.lead[0]


def test_a_cache_that_is_off_is_not_also_a_slow_prefill(tmp_path):
    base = simulate(tmp_path / "base", 1, STEADY, **CALIBRATED)
    off = CALIBRATED | {"engine": {"dp_size": 1, "disable_radix_cache": True}}
    [point] = treeplay.compare(base, simulate(tmp_path / "new", 2, STEADY, **off)).points
    assert point.cause.blamed == ["prefix_hit"]


def test_the_baseline_stays_until_a_change_is_accepted(night_of, command, tmp_path):
    night_of(tmp_path, [1] * 2 + [1.15] * 9)
    code, report = command("history", tmp_path)
    assert code == 1 and "--accept n02" in report["lead"][-1]

    out, reason = tmp_path / ".out", "<b>the exact kernel</b>"
    assert command("history", tmp_path, "--accept", "n02", "--reason", reason, "--out", out)[0] == 0
    page = (out / "history.html").read_text()
    assert "n02 was accepted: &lt;b&gt;the exact kernel" in page and reason not in page
    code, report = command("history", tmp_path)
    assert (code, report["verdict"], report["accepted"][0]["reason"]) == (0, "unchanged", reason)

    night_of(tmp_path, [1.3], first=11)
    assert events_in(report := treeplay.history(tmp_path))[-1] == ("n11", "regressed")
    assert report.verdict == "regressed" and "n02" not in report.lead[0]
    assert treeplay.history(tmp_path, accept="n11", reason="again").exit_code() == 0


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--accept", "n01"], "--reason"),
        (["--reason", "why"], "--accept NIGHT"),
        (["--accept", "n09", "--reason", "why"], "has no night n09; its latest is n01"),
    ],
)
def test_an_acceptance_needs_a_night_and_a_reason(flags, words, night_of, command, tmp_path):
    night_of(tmp_path, [1, 1])
    code, error = command("history", tmp_path, *flags)
    assert code == 2 and words in error and not (tmp_path / "accepted.json").exists()


def test_a_change_of_workload_must_be_accepted(run_of, command, tmp_path):
    for day, duration in enumerate([40, 40, 60, 60]):
        when = {"window__start_unix": day * DAY_S, "workload__parts__duration": duration}
        copy(run_of("base"), tmp_path / f"n{day}", records=False, **when)
    code, error = command("history", tmp_path)
    assert code == 2 and "--duration is 40 against 60" in error and "--accept n2 " in error
    assert command("history", tmp_path, "--accept", tmp_path / "n2", "--reason", "longer")[0] == 0
    assert json.loads((tmp_path / "accepted.json").read_text())["accepted"][0]["night"] == "n2"
