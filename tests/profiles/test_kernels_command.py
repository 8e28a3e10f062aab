"""Compare real profiles and recorded runs whose truths are known, and written ones of two ranks."""

import json
import shutil

import pytest

import treeplay as api
from tests import recorded
from tests.profiles.written import (
    ALL_REDUCE,
    ATTENTION,
    DECODE,
    MATMUL,
    events_of,
    write,
    write_ranks,
)
from tests.support import CAPTURES, ROOT, in_process

BEFORE, AFTER = (ROOT / "examples" / "h200" / side for side in ("before", "after"))


def real(run, load):
    [path] = (CAPTURES / "profiles").glob(f"{run}.{load}*")
    return path


def change_of(sides):
    return sides.new / sides.base - 1


def changed(comparison):
    return {kernel.name: kernel.how for kernel in comparison.kernels if kernel.how}


class TestRealProfiles:
    @pytest.mark.parametrize(
        ("base", "new", "load"),
        [
            ("same-1", "same-2", "decode"),
            ("same-3", "same-4", "decode"),
            ("same-3", "same-4", "pre"),
        ],
    )
    def test_unchanged_launches_name_nothing(self, base, new, load):
        found = api.kernels(real(base, load), real(new, load))
        assert abs(change_of(found.busy_us)) < 0.004
        assert found.summary.startswith("Kernels: unchanged") and "waits" not in found.summary
        assert changed(found) == {}

    def test_one_kv_split_slows_attention(self):
        done = in_process("kernels", real("same-1", "dec"), real("kv-splits", "dec"), "--json")
        found = json.loads(done.stdout)
        first = found["kernels"][0]
        assert (done.returncode, first["name"]) == (0, "_fwd_grouped_kernel_stage1")
        assert (first["base_us"], first["new_us"]) == pytest.approx((1110, 8170), abs=5)
        assert found["busy_us"]["new"] / found["busy_us"]["base"] == pytest.approx(1.77, abs=0.01)
        assert (
            "attention `_fwd_grouped_kernel_stage1` 1.11 -> 8.17 ms a step, all" in found["summary"]
        )

    @pytest.mark.parametrize(("load", "change"), [("prefill", 0.109), ("decode", 0.045)])
    def test_an_unfused_activation_is_blamed_and_no_matrix_product(self, load, change):
        found = api.kernels(real("same-3", load), real("fallback", load))
        assert change_of(found.busy_us) == pytest.approx(change, abs=0.001)
        expected = {
            "sigmoid_kernel_cuda<float>": "new",
            "silu_kernel<BFloat16>": "gone",
            "direct_copy_kernel_cuda<float>": "more calls",
        }
        assert changed(found).items() > expected.items()
        assert all(name in found.summary for name in expected)
        assert "nvjet" not in found.summary + "".join(changed(found))

    def test_without_overlap_the_gpu_waits_for_the_host(self):
        summary = api.kernels(real("same-3", "decode"), real("no-overlap", "decode")).summary
        assert summary.startswith("Kernels: unchanged") and "the GPU waits for the host" in summary

    def test_small_chunks_slow_attention_and_only_replace_a_matrix_kernel(self):
        found = api.kernels(real("same-4", "prefill"), real("small-chunks", "prefill"))
        assert change_of(found.busy_us) == pytest.approx(0.061, abs=0.001)
        assert changed(found)["nvjet_sm90_tst_320x128_64x3_1x2_h_bz_coopB_TNT"] == "gone"
        assert found.summary.startswith("Kernels: attention `_fwd_kernel`")
        assert "waits for the host" in found.summary and "nvjet" not in found.summary

    def test_other_batch_sizes_are_not_comparable(self):
        summary = api.kernels(real("same-1", "decode"), real("same-3", "decode")).summary
        assert "not comparable" in summary and "a batch of 4 in BASE and a batch of 32" in summary

    def test_a_decode_step_is_not_compared_with_a_prefill(self):
        done = in_process("kernels", real("same-3", "decode"), real("same-3", "prefill"))
        assert done.returncode == 2 and "profile the same load" in done.stderr


class TestWrittenProfiles:
    def test_a_slow_rank_is_blamed_and_not_the_all_reduce_that_waits_for_it(self, tmp_path):
        base = write_ranks(tmp_path / "base", [[200, 200], [200, 200]])
        found = api.kernels(base, write_ranks(tmp_path / "new", [[200, 200], [500, 500]]))
        assert (found.rank, changed(found)) == ("TP-1", {"fused_moe_kernel": "slower"})
        assert (found.kernels[0].base_us, found.kernels[0].new_us) == (400, 1000)
        assert found.summary.startswith("Kernels: MoE `fused_moe_kernel` 0.40 -> 1.00 ms a step")

    def test_uneven_ranks_with_the_same_work_are_said_to_wait(self, tmp_path):
        base = write_ranks(tmp_path / "base", [[200, 200], [200, 200]])
        found = api.kernels(base, write_ranks(tmp_path / "new", [[100, 300], [300, 100]]))
        assert changed(found) == {}
        assert "the GPU waits for other ranks (0.00 -> 0.20 ms a step)" in found.summary

    def test_a_slower_link_is_blamed_on_communication_only_with_every_rank(self, tmp_path):
        base = write_ranks(tmp_path / "base", [[200], [200]], transfer_us=50)
        new = write_ranks(tmp_path / "new", [[200], [200]], transfer_us=150)
        assert api.kernels(base, new).summary.startswith(f"Kernels: communication `{ALL_REDUCE}`")
        alone = api.kernels(*(side / "id-TP-0.trace.json.gz" for side in (base, new)))
        assert alone.summary.startswith("Kernels: waiting for another rank, or communication")

    def test_a_slow_rank_that_only_moves_is_no_change(self, tmp_path):
        base = write_ranks(tmp_path / "base", [[400], [200]])
        found = api.kernels(base, write_ranks(tmp_path / "new", [[200], [400]]))
        assert found.summary.startswith("Kernels: unchanged") and "waits" not in found.summary

    def test_a_missing_rank_is_noted_and_its_lateness_not_blamed_on_communication(self, tmp_path):
        base = write_ranks(tmp_path / "base", [[200], [200], [200]])
        new = write_ranks(tmp_path / "new", [[200], [200], [900]])
        (new / "id-TP-2.trace.json.gz").unlink()
        summary = api.kernels(base, new).summary
        assert (
            summary.startswith("Kernels: waiting for another rank")
            and "3 ranks, and NEW 2" in summary
        )

    @pytest.mark.parametrize(
        ("new_us", "finding"),
        [
            ((300, 300, 300, 300, 1000, 2000), "all of the +23.5% change"),
            ((100, 100, 100, 100, 2000, 1000), "GPU time is unchanged (+0.0%), but `kernel_"),
            ((100, 100, 100, 100, 1000, 2400), "`kernel_5` 2.00 -> 2.40 ms a step, all"),
        ],
        ids=["most kernels, but little time", "offsetting", "most time, but one kernel"],
    )
    def test_kernels_that_moved_are_named(self, tmp_path, new_us, finding):
        def profile(name, times_us):
            kernels = [(f"kernel_{n}", us) for n, us in enumerate(times_us)]
            return write(tmp_path / name, events_of([(DECODE, kernels)] * 3))

        base = profile("base.json", (100, 100, 100, 100, 1000, 2000))
        assert finding in api.kernels(base, profile("new.json", new_us)).summary

    def test_a_lower_clock_singles_out_no_kernel(self, tmp_path):
        def profile(factor):
            kernels = [(f"kernel_{n}", factor * 100 * n) for n in range(1, 8)]
            return write(tmp_path / f"{factor}.json", events_of([(DECODE, kernels)] * 3))

        assert "(+20.0%), and no kernel stands out" in api.kernels(profile(1), profile(1.2)).summary

    def test_a_kernels_name_cannot_act_on_the_terminal(self, tmp_path):
        base = write(tmp_path / "a.json", events_of([(DECODE, [(MATMUL, 100)])]))
        new = write(tmp_path / "b.json", events_of([(DECODE, [("\x1b[2J\nx", 900)])]))
        output = in_process("kernels", base, new).stdout
        assert "\x1b" not in output and "\\x1b[2J" in output.splitlines()[0]

    def test_a_prefill_of_more_tokens_is_scaled_and_flagged(self, tmp_path):
        chunk = "step[EXTEND bs=1 toks=512]", [(ATTENTION, 100)]
        base, new = (write(tmp_path / f"{n}.json", events_of([chunk] * n)) for n in (2, 4))
        found = api.kernels(base, new)
        assert (found.busy_us.base, found.busy_us.new, found.is_same_load) == (200, 200, False)


class TestRecordedRuns:
    @pytest.fixture(scope="class")
    @classmethod
    def runs(cls, tmp_path_factory):
        return recorded.unpack("kernels", tmp_path_factory.mktemp("recorded"))

    @staticmethod
    def line_of(report):
        [line] = [line for line in report.lead if line.startswith("Kernels: ")]
        return line

    @pytest.mark.parametrize(
        ("base", "new", "finding"),
        [
            (["same-1"], "same-2", "Kernels: unchanged"),
            (["same-1", "same-4"], "same-3", "Kernels: unchanged"),
            (["calibrated"], "no-overlap", "the GPU waits for the host"),
            (["calibrated"], "fp8-kv", "`float8_copy_kernel_cuda<BFloat16>` is new"),
            (["calibrated"], "fp32-head", "GPU time is unchanged (+0.1%), but `nvjet_sm90_tss"),
        ],
    )
    def test_compare_has_one_line_on_them(self, runs, base, new, finding):
        assert finding in self.line_of(api.compare([runs / name for name in base], runs / new))

    def test_kernels_never_decide_the_verdict(self, runs, tmp_path):
        result = json.loads((runs / "same-2" / "result.json").read_text())
        result["kernels"] = json.loads((AFTER / "result.json").read_text())["kernels"]
        (tmp_path / "result.json").write_text(json.dumps(result))
        report = api.compare(runs / "same-1", tmp_path)
        assert "matmul_kernel_persistent" in self.line_of(report)
        assert (
            report.verdict == api.compare(runs / "same-1", runs / "same-2").verdict != "regressed"
        )

    def test_history_and_both_pages_name_the_kernel(self, tmp_path):
        for night, run in (("01", BEFORE), ("02", AFTER)):
            shutil.copytree(run, tmp_path / "nights" / night)
        history = api.history(tmp_path / "nights", html=tmp_path / "history.html")
        assert "`matmul_kernel_persistent` is new" in self.line_of(history)
        api.compare(BEFORE, AFTER, html=tmp_path / "compare.html")
        for page in ("history.html", "compare.html"):
            assert ">matmul_kernel_persistent</code>" in (tmp_path / page).read_text()

    def test_two_runs_give_their_decode_step_and_their_prefill(self):
        found = api.kernels(BEFORE, AFTER)
        assert [phase.phase for phase in found.phases] == ["decode", "prefill"]
        # The calibration timed the same batch without a profiler.
        step_ms = api.open_run(AFTER).result.calibration.trace_step.step_ms
        assert found.busy_us.new / 1000 == pytest.approx(step_ms, rel=0.03)

    def test_a_run_without_tables_names_the_flag(self):
        [old, *_] = sorted((ROOT / "tests" / "goldens").rglob("result.json"))
        done = in_process("kernels", old, AFTER)
        assert done.returncode == 2 and "run it again with --kernels" in done.stderr
