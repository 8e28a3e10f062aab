"""These tests cover dataset revisions, and reading from the hub's cache on an offline node."""

import json
from types import SimpleNamespace

import huggingface_hub
import pytest

from treeplay.errors import InputError
from treeplay.traces.trace_set import TraceSet

OLD, NEW = "1" * 40, "2" * 40


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def add_to_cache(repo, files):
        for name, content in files.items():
            (path := tmp_path / repo / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content)

    return add_to_cache


def trace(name):
    return json.dumps({"id": name, "requests": [{"in": 9, "out": 1}]})


def ids(source):
    return [tree.trace_id for tree in TraceSet(source).trees()]


@pytest.mark.parametrize(
    ("suffix", "wanted"),
    [("", "new"), *((s, "old") for s in ("@v1.0", f"@{OLD}", "@v1.0/a.jsonl", "@refs/pr/3"))],
)
def test_a_revision_is_found_in_the_cache(cache, suffix, wanted):
    files = {"refs/main": NEW, "refs/v1.0": OLD, "refs/refs/pr/3": OLD}
    files |= {f"snapshots/{OLD}/a.jsonl": trace("old"), f"snapshots/{NEW}/a.jsonl": trace("new")}
    cache("datasets--team--traces", files)
    assert ids(f"hf:team/traces{suffix}") == [wanted]
    with pytest.raises(InputError, match="did not serve it"):
        ids("hf:team/traces@v2")


def test_a_revision_is_requested_from_the_hub(tmp_path, monkeypatch):
    def info(repo, revision, **_):
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=f"{revision}.jsonl")])

    def download(repo, file, revision, **_):
        (tmp_path / "file").write_text(trace(f"{file} at {revision}"))
        return tmp_path / "file"

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub, "dataset_info", info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert ids("hf:team/traces@a%2Fb") == ["a/b.jsonl at a/b"]


def test_a_cached_dataset_may_lack_its_readme_but_not_a_trace(cache):
    def cache_all_but(lacking):
        listed = {name: {"size": 1, "blob_id": OLD} for name in ("a.jsonl", lacking)}
        files = {"refs/main": NEW, f"snapshots/{NEW}/a.jsonl": trace("a")}
        files[f"trees/{NEW}.json"] = json.dumps({"format_version": 1, "files": listed})
        cache(f"datasets--team--{lacking[0]}", files)
        return f"hf:team/{lacking[0]}"

    assert ids(cache_all_but("README.md")) == ["a"]
    with pytest.raises(InputError, match="a whole copy"):
        ids(cache_all_but("b.jsonl"))
