"""Revisions, and what an offline node makes of the hub's cache."""

import json
from types import SimpleNamespace

import huggingface_hub
import pytest

from treeplay.errors import InputError
from treeplay.traces.corpus import Corpus
from treeplay.traces.text.tokenizer import load_tokenizer

OLD, NEW = "1" * 40, "2" * 40


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def hold(repo, files):
        for name, content in files.items():
            (path := tmp_path / repo / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content)

    return hold


def trace(name):
    return json.dumps({"id": name, "requests": [{"in": 9, "out": 1}]})


def ids(source):
    return [tree.trace_id for tree in Corpus(source).trees()]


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


def test_a_revision_is_asked_of_the_hub(tmp_path, monkeypatch):
    def info(repo, revision, **_):
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=f"{revision}.jsonl")])

    def download(repo, file, revision, **_):
        (tmp_path / "file").write_text(trace(f"{file} at {revision}"))
        return tmp_path / "file"

    monkeypatch.setattr(huggingface_hub, "dataset_info", info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert ids("hf:team/traces@a%2Fb") == ["a/b.jsonl at a/b"]


@pytest.mark.parametrize("lacking", ["README.md", "b.jsonl"])
def test_a_dataset_that_was_fetched_with_a_filter_is_read(cache, lacking, caplog, monkeypatch):
    monkeypatch.setattr("treeplay.traces.shows_downloads", True)
    listed = {name: {"size": 1, "blob_id": OLD} for name in ("a.jsonl", lacking)}
    files = {"refs/main": NEW, f"snapshots/{NEW}/a.jsonl": trace("a")}
    files[f"trees/{NEW}.json"] = json.dumps({"format_version": 1, "files": listed})
    cache("datasets--team--traces", files)
    assert ids("hf:team/traces") == ["a"]
    assert ("only some of its traces" in caplog.text) == (lacking == "b.jsonl")


@pytest.mark.parametrize(
    "sign", [f"snapshots/{NEW}/tiktoken.model", f".no_exist/{NEW}/tokenizer.json"]
)
def test_the_cache_tells_that_a_model_has_no_tokenizer_file(cache, sign):
    cache("models--team--model", {"refs/main": NEW, sign: ""})
    with pytest.raises(InputError, match=r"the model has no tokenizer\.json"):
        load_tokenizer("team/model")
