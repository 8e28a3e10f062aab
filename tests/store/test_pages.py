"""The saved pages give back what the server published, and never harm the run."""

import os
from types import SimpleNamespace

from tests.support import CAPTURES
from treeplay.servers.redaction.secrets import Secrets
from treeplay.store.pages import PAGES, MetricsPage, MetricsPageWriter, read_pages


def save(folder, *texts, scrub=str):
    writer = MetricsPageWriter(folder, scrub)
    for number, text in enumerate(texts):
        writer.add(MetricsPage(number, None if number else "start", "http://gpu:1", text))
    writer.close()


def restored(folder):
    """Return each saved page as a dict from series to value."""
    lines, values, pages = [], {}, []
    for change in read_pages(folder):
        lines += change.new_lines
        values |= change.values
        pages.append({lines[n]: value for n, value in values.items() if value is not None})
    return pages


def test_real_pages_come_back_whole(tmp_path):
    names = "metrics_before.body", "metrics_after.body", "metrics_before.body"
    texts = [(CAPTURES / "sglang_hicache" / name).read_text() for name in names]
    save(tmp_path, *texts)
    lines = [[line.rpartition(" ") for line in t.splitlines() if line[0] != "#"] for t in texts]
    expected = [{head: float(n) for head, _, n in page if n != "NaN"} for page in lines]
    assert restored(tmp_path) == expected


def test_only_what_changed_is_saved(tmp_path):
    save(tmp_path, "a 1\nb 2\n", "a 1\nb 3\n", "b 3\na 4\n", "ab 4\nb 3\n")
    assert list(read_pages(tmp_path))[1].values == {1: 3}
    assert restored(tmp_path)[1:] == [{"a": 1, "b": 3}, {"a": 4, "b": 3}, {"ab": 4, "b": 3}]


def test_odd_lines_are_read_or_passed_over(tmp_path):
    page = 'a{x="} 7 \\""} 1 1700000000\r\nb\t2e3\nc NaN\nd +Inf\n<html> 5\nnot found\n\n# 9\n'
    save(tmp_path, page, page.replace(" 1 17", " 2 18"))
    assert restored(tmp_path) == [{'a{x="} 7 \\""}': n, "b": 2000} for n in (1, 2)]


def test_only_the_measured_load_is_kept(tmp_path):
    writer = MetricsPageWriter(tmp_path, str)
    for t_ns, mark in (1, None), (2, "start"), (3, None), (0, None), (4, "end"):
        writer.add(MetricsPage(t_ns, mark, "http://gpu:1", "a 1"))
    writer.close()
    assert [change.t_ns for change in read_pages(tmp_path)] == [2, 3, 4]


def test_secrets_are_hidden_and_names_are_not(tmp_path):
    secrets = Secrets()
    secrets.add("sglang")
    page = '# HELP sglang:a by sglang\nsglang:a{key="sglang",at="http://me:hunter2@host"} 1'
    save(tmp_path, page, scrub=secrets.scrub)
    assert next(read_pages(tmp_path)).new_lines == [
        "# HELP sglang:a by <redacted>",
        'sglang:a{key="<redacted>",at="http://<redacted>@host"}',
    ]


def test_a_file_cut_anywhere_gives_its_whole_pages(tmp_path):
    save(tmp_path, "a 1", "a 2", "a 3")
    content, counts = (tmp_path / PAGES).read_bytes(), set()
    for size in range(len(content)):
        (tmp_path / PAGES).write_bytes(content[:size])
        pages = restored(tmp_path)
        assert pages == [{"a": 1}, {"a": 2}, {"a": 3}][: len(pages)]
        counts.add(len(pages))
    assert counts == {0, 1, 2, 3}


def test_the_last_room_on_a_disk_is_left_alone(tmp_path, monkeypatch):
    disk = SimpleNamespace(f_blocks=1000, f_bavail=10, f_frsize=4096)
    monkeypatch.setattr(os, "statvfs", lambda _: disk)
    save(tmp_path, "a 1", "a 2")
    assert restored(tmp_path) == []


def test_a_file_that_cannot_be_written_stops_nothing(tmp_path):
    save(tmp_path / "gone", *["a 1"] * 1000)
    assert restored(tmp_path / "gone") == []
