"""The program reads the code of a reason, and what was stored without one gets it at load."""

import json
import shutil
import tarfile

import pytest

import treeplay
from tests.metrics.runs import request, unanswered, write_run
from tests.support import ROOT
from treeplay.cli.main import main
from treeplay.store.calibration import Calibration
from treeplay.store.codes import Code, MicrobenchmarkId
from treeplay.store.manifest import ServerFacts
from treeplay.store.state import State
from treeplay.store.upgrade import upgraded

STORED = ROOT / "tests/goldens/v1/stored"


def reasons_without_a_code(value):
    if isinstance(value, dict):
        for key, item in value.items():
            if key.endswith("reason") and item and not value.get(f"{key}_code"):
                yield key, item
            yield from reasons_without_a_code(item)


def test_every_reason_and_warning_of_a_result_has_its_code(tmp_path):
    result = write_run(tmp_path, [unanswered("failed")], slo={"ttft_p90_ms": 1})
    assert result["invalid_reason_codes"] == ["requests_failed"]
    assert len(result["warning_codes"]) == len(result["warnings"])
    assert result["per_gpu"]["reason_code"] == "gpus_unknown"
    assert list(reasons_without_a_code(result)) == []


@pytest.mark.parametrize(
    ("code", "text", "is_client_fault"),
    [("client_limited", "reworded", True), ("server_died", "the client limited the run", False)],
)
def test_the_code_decides_whose_fault_it_was_and_not_the_text(
    tmp_path, code, text, is_client_fault
):
    result = write_run(tmp_path, [request()])
    result |= {"valid": False, "invalid_reasons": [text], "invalid_reason_codes": [code]}
    (tmp_path / "result.json").write_text(json.dumps(result))
    assert bool(treeplay.open_run(tmp_path).why_uninformative) == is_client_fault


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("the client limited the run: its worker 0 used 99% of a core", Code.CLIENT_LIMITED),
        ("the client limited the run: all lanes waited for the next trace", Code.TRACES_TOO_SLOW),
        ("client worker 1 died; was it out of memory?", Code.CLIENT_FAILED),
        ("--ray 10.0.0.1:6379: no cluster answers there", Code.CLIENT_FAILED),
        ("cannot write the run folder: No space left on device", Code.CANNOT_WRITE),
        ("the server refuses the key (HTTP 401: no); check --api-key", Code.KEY_REFUSED),
        ("12 of the first 20 requests failed (--fail-fast)", Code.REQUESTS_FAILED),
        ("the server died: it no longer answers at its address", Code.SERVER_DIED),
        ("words that no release wrote", Code.UNCLASSIFIED),
    ],
)
def test_a_reason_of_an_older_release_gets_its_code(text, code):
    assert upgraded(State(problems=[text])).problem_codes == [code]


def test_a_failed_microbenchmark_of_an_older_release_gets_its_code():
    titles = [
        "Step of 8 x 4,096 tokens",
        "Prefill of 1,024 cold",
        "Prefill of 256 on 16,384 cached",
    ]
    assert upgraded(Calibration(schema_version=1, failed=titles)).failed_cells == [
        MicrobenchmarkId("step", 8, 4096, 0),
        MicrobenchmarkId("prefill", 1, 0, 1024),
        MicrobenchmarkId("prefill", 1, 16384, 256),
    ]


def test_a_flag_that_is_called_reason_is_left_alone():
    assert upgraded(ServerFacts(flags={"reason": "x"})).flags == {"reason": "x"}


def test_the_texts_of_runs_on_real_gpus_are_all_known(tmp_path):
    with tarfile.open(ROOT / "tests/recorded/calibrated.tar.xz") as archive:
        archive.extractall(tmp_path)
    results = [treeplay.open_run(file.parent).result for file in tmp_path.rglob("result.json")]
    assert any(result.warnings for result in results)
    assert not any("unclassified" in json.dumps(result.to_dict()) for result in results)


def test_a_killed_run_is_invalid_whichever_release_rebuilt_it(tmp_path, capsys):
    killed = shutil.copytree(STORED / "killed", tmp_path / "killed")
    assert main(["report", str(killed), "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["invalid_reason_codes"] == ["killed"]
    old_result = json.loads((STORED / "../expected/report-killed.json").read_text())["json"]
    (killed / "result.json").write_text(json.dumps(old_result))
    assert (old_result["valid"], treeplay.open_run(killed).valid) == (True, False)
