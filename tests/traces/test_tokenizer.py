import os
import socket
import subprocess
import sys

import pytest

from tests.support import ROOT
from tests.traces.prompting import write_tiny_bpe
from treeplay.errors import InputError
from treeplay.traces.text.tokenizer import load_tokenizer


def test_a_folder_a_file_and_a_home_path_all_load(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(write_tiny_bpe(tmp_path)))
    for name in (str(tmp_path), str(tmp_path / "tokenizer.json"), "~/"):
        assert load_tokenizer(name).count([" the", "123", ""]) == [1, 3, 0]


def test_saved_truncation_and_padding_are_ignored(tmp_path):
    truncation = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    padding = {"strategy": {"Fixed": 4}, "direction": "Right", "pad_to_multiple_of": None}
    padding |= {"pad_id": 0, "pad_type_id": 0, "pad_token": "!"}
    write_tiny_bpe(tmp_path, truncation=truncation, padding=padding)
    assert load_tokenizer(str(tmp_path)).count(["1", "123456789"]) == [1, 9]


def test_a_tokenizer_that_is_only_code_is_refused_and_not_run(tmp_path):
    (tmp_path / "tokenization.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "tokenizer_config.json").write_text(
        '{"auto_map": {"AutoTokenizer": ["tokenization.Custom", null]}}'
    )
    with pytest.raises(InputError, match=r"has no tokenizer\.json"):
        load_tokenizer(str(tmp_path))
    assert not (tmp_path / "ran").exists()


def test_a_broken_file_and_a_missing_path_are_named(tmp_path):
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(InputError, match="cannot be read"):
        load_tokenizer(str(tmp_path))
    with pytest.raises(InputError, match="absent: no such file or folder"):
        load_tokenizer(str(tmp_path / "absent"))


def load_with_a_silent_hub(cache):
    script = """
from treeplay.traces import hub
from treeplay.traces.text import tokenizer
hub.ANSWER_TIMEOUT_S = 0.5
print(tokenizer.load_tokenizer("some/model").count(["123"]))
"""
    with socket.create_server(("127.0.0.1", 0)) as hub:
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}",
            "HF_HOME": str(cache),
            "PATH": os.environ["PATH"],
        }
        command = [sys.executable, "-c", script]
        return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, timeout=30)


def test_a_hub_that_never_answers_is_given_up(tmp_path):
    assert b"the hub cannot be reached" in load_with_a_silent_hub(tmp_path).stderr


def test_a_cached_tokenizer_needs_no_hub(tmp_path):
    model, commit = tmp_path / "hub" / "models--some--model", "0" * 40
    (model / "snapshots" / commit).mkdir(parents=True)
    write_tiny_bpe(model / "snapshots" / commit)
    (model / "refs").mkdir()
    (model / "refs" / "main").write_text(commit)
    assert load_with_a_silent_hub(tmp_path).stdout == b"[3]\n"
