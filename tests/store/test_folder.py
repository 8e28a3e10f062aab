import json

import pytest

from treeplay.errors import InputError
from treeplay.store.comparison import Acceptances
from treeplay.store.folder import check_unused, read_json
from treeplay.store.result import Result


def error_of(path, kind, *remedy):
    path.write_text(json.dumps({"schema_version": 1, "accepted": [{"night": 3}]}))
    with pytest.raises(InputError) as caught:
        read_json(path, kind, *remedy)
    return str(caught.value)


def test_a_file_with_wrong_fields_gets_the_callers_remedy(tmp_path):
    path = tmp_path / "accepted.json"
    assert error_of(path, Acceptances, "delete it, and accept a night again") == (
        f"{path} has a wrong or missing field (Expected `str`, got `int` - at "
        "`$.accepted[0].night`); delete it, and accept a night again"
    )


def test_a_runs_file_with_wrong_fields_can_be_rebuilt(tmp_path):
    message = error_of(tmp_path / "result.json", Result)
    assert "is not the result of a run" in message
    assert message.endswith("give the folder of a run, or rebuild it with treeplay report")


def test_only_the_profiles_that_a_run_keeps_make_a_folder_count_as_used(tmp_path):
    (tmp_path / "profiles" / "mine").mkdir(parents=True)
    check_unused(tmp_path)
    (tmp_path / "profiles" / "decode").mkdir()
    with pytest.raises(InputError, match="already holds a run"):
        check_unused(tmp_path)
