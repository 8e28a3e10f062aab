"""These tests cover tables of counts, plain prompts and lists of messages."""

import csv
import json

import pandas
import pytest

from tests.traces.agent_logs import load, outline
from tests.traces.real_text import (
    CALL,
    assistant,
    edges,
    read,
    sent,
    system,
    trees_of,
    turn,
    user,
    write,
)
from treeplay.errors import InputError
from treeplay.traces.blocks import to_ids
from treeplay.traces.trace_set import TraceSet

CLEAN = """\
TIMESTAMP,ContextTokens,GeneratedTokens
2024-03-01 09:00:00.1000000,700,12
2024-03-01 09:00:00.3500000,1290,40
2024-03-01 09:00:01.0000000,21000,5
"""
ROWS = [(0, 700, 12), (0.25, 1290, 40), (0.9, 21000, 5)]
SAVED_AS = {
    "clean": CLEAN.encode(),
    "excel's utf-8": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "excel's unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "an old mac's": CLEAN.replace("\n", "\r").encode(),
    "with a title and gaps": ("Usage in März,,\n,,\n" + CLEAN.replace("\n", ",\n,,,\n")).encode(
        "cp1252"
    ),
    "german": (
        b"sep=;\nTimestamp;Context Tokens;Generated Tokens\n01.03.2024 09:00:00,10;700;12\n"
        b"01.03.2024 09:00:00,35;1.290;40\n01.03.2024 09:00:01,00;21.000;5\n"
    ),
    "american": (
        b"time,input tokens,output tokens\n3/1/2024 9:00:00.10 AM,700,12\n"
        b'3/1/2024 9:00:00.35 AM,"1,290",40\n3/1/2024 9:00:01 AM,"21,000",5\n'
    ),
    "decimal commas": b"time (s);isl;osl\n0;700,00;12\n0,25;1290,00;40\n0,9;21000,00;5\n",
    "the day apart": b"date,time,isl,osl\n2024-03-01,23:59:59.5,700,12\n"
    b"2024-03-01,23:59:59.75,1290,40\n2024-03-02,00:00:00.4,21000,5",
    "pandas' lengths of time": b"time,isl,osl\n0 days 00:00:00,700,12\n0 days 00:00:00.25,1290,40\n"
    b"0 days 00:00:00.9,21000,5",
    "pandas' json": json.dumps(
        {
            name: dict(enumerate(cells))
            for name, *cells in zip(["t_s", "isl", "osl"], *ROWS, strict=True)
        }
    ).encode(),
    "newest first": "\n".join([CLEAN.split("\n")[0], *CLEAN.split("\n")[:0:-1]]).encode(),
    "pandas' index and floats": b",time_ms,isl,osl\n0,0,700.0,12\n1,250,1290.0,40\n2,900,21000.0,5",
    "mooncake's names": b"timestamp,input_length,output_length\n0,700,12\n250,1290,40\n900,21000,5",
    "json lines": "\n".join(
        json.dumps(
            {"ts": 1_790_000_000_000 + 1000 * at, "prompt_tokens": n, "completion_tokens": out}
        )
        for at, n, out in ROWS
    ).encode(),
}


def table(folder, content, name="usage.csv", **columns):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load(folder / name, columns=columns)


def rows_of(trees):
    return [
        (round(t.arrival_s, 3), t.requests[0].input_tokens, t.requests[0].output_tokens)
        for t in trees
    ]


@pytest.mark.parametrize("name", ["usage.csv", "usage"])
@pytest.mark.parametrize("form", SAVED_AS)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, form, name):
    trees, skipped = table(tmp_path, SAVED_AS[form], name)
    assert (rows_of(trees), skipped) == (ROWS, [])


def test_parquet_holds_tables_and_any_other_format(tmp_path):
    (tmp_path / "a.csv").write_text(CLEAN)
    frame = pandas.read_csv(tmp_path / "a.csv", parse_dates=["TIMESTAMP"])
    frame.to_parquet(tmp_path / "a.parquet")
    assert rows_of(load(tmp_path / "a.parquet")[0]) == ROWS
    messages = [
        user("a"),
        assistant("") | {"tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c1", "content": "b"},
    ]
    pandas.DataFrame([{"messages": messages}]).to_parquet(tmp_path / "b.parquet")
    assert sent(load(tmp_path / "b.parquet")[0][0].requests[0]) == messages
    (tmp_path / "c.parquet").write_bytes((tmp_path / "a.parquet").read_bytes()[:-9])
    with pytest.raises(InputError, match="cut off or damaged"):
        load(tmp_path / "c.parquet")


@pytest.mark.parametrize(
    ("content", "remedy", "columns"),
    [
        (
            "at_s,ctx,gen\n0,7,1\n60,8,2",
            "--column input=NAME --column output=NAME",
            {"input": "ctx", "output": "gen", "time": "at_s:s"},
        ),
        ("time_s,isl,prompt_tokens,osl\n0,7,9,1\n60,8,9,2", "--column input=isl", {"input": "ISL"}),
        (
            "timestamp,isl,osl\n0,7,1\n60000,8,2",
            "--column time=timestamp:s (or ms",
            {"time": "timestamp:ms"},
        ),
        (
            "time,isl,osl\n45352.5,7,1\n45352.50069444444,8,2",
            "--column time=time:d",
            {"time": "time:d"},
        ),
        (
            "date,isl,osl\n1/2/2026 23:59:30,7,1\n2/2/2026 0:00:30,8,2",
            "--column time=date:dmy",
            {"time": "date:dmy"},
        ),
    ],
)
def test_what_is_unclear_is_refused_with_the_flag_that_settles_it(
    tmp_path, content, remedy, columns
):
    [skipped] = [item for item in table(tmp_path, content)[1] if item.reason == "malformed"]
    assert remedy in skipped.message
    assert rows_of(table(tmp_path, content, **columns)[0]) == [(0, 7, 1), (60, 8, 2)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("isl,osl\n1.000,5", "may be thousands or a fraction"),
        ("ts,isl,osl\n1.79E+12,7,5", "a spreadsheet rounded"),
        ("time,isl,osl\n00:00.1,7,5", "dropped the date and the hour"),
        ("time,isl,osl\nMay,7,5", "time is 'May'"),
        ("isl,osl\n7,5,9", "3 cells and the header 2"),
        ("isl,osl\n7.5,5", "a whole number"),
        ("isl,osl,num_model_requests\n7,5,9", "sums several requests"),
        ("request_length,response_length\n700,500", "counts the input and the output tokens;"),
        ("prompt,osl\n\"[{'role': 'user', 'content': 'a'}]\",5", "write them with json.dumps"),
        ("session,isl,osl\n1.23457E+17,7,5", "rounded a long id"),
        ('session;isl;osl\n"1,23457E+17";7;5', "rounded a long id"),
        ("time,end_time,isl,osl\n23:59:59,00:00:02,7,5", "ends before it starts"),
        ("name,isl,osl\nAverage,7,5", "the sums of other rows"),
        ("isl,osl\nNULL,5", "isl is missing"),
        ("isl,osl\nprivate words,5", "isl is some text"),
        (b"prompt,osl\n" + "你好世界".encode() * 9 + b"\x98\xff,5", "the text is damaged"),
    ],
)
def test_a_cell_that_cannot_be_trusted_is_refused_with_its_line_and_cause(tmp_path, content, cause):
    trees, [skipped] = table(tmp_path, content)
    assert (trees, skipped.origin[-2:]) == ([], ":2") and cause in skipped.message


def test_a_table_with_no_header_is_refused(tmp_path):
    with pytest.raises(InputError, match="usage.csv:1: the columns have no names"):  # noqa: RUF043
        table(tmp_path, "0,700,12\n1,800,12")


def test_what_is_assumed_or_not_used_is_noted(tmp_path):
    trees, notes = table(tmp_path, "t,isl,osl,latency,user\n0.5,7,1,900,ann\n2,8,2,800,ann")
    assert (rows_of(trees), {note.reason for note in notes}) == ([(0, 7, 1), (1.5, 8, 2)], {"note"})
    assert [note.message.split()[0] for note in notes] == ["'t'", "'latency'", "'user'"]


def test_the_rows_of_a_session_are_a_chain_and_anthropics_cache_counts_are_added(tmp_path):
    header = "session,time_s,latency_ms,input_tokens,cache_read_input_tokens,"
    header += "cache_creation_input_tokens,output_tokens"
    (tree, _), _ = table(
        tmp_path, f"{header}\na,9,500,6,640,58,2\nb,3,500,5,0,0,3\na,0,2000,4,0,636,1"
    )
    assert (tree.trace_id, outline(tree), edges(tree)[1]) == (
        "a",
        [(0, 640, 1, 0), (0, 704, 2, 640)],
        [(0, 7, False)],
    )


@pytest.mark.parametrize("header", ["number,isl,osl", "time_s,isl,osl"])
def test_a_table_in_order_with_no_sessions_is_read_as_it_is_needed(tmp_path, header):
    rows = [f"{n},7,1" for n in range(1500)]
    (path := tmp_path / "long.csv").write_text("\n".join([header, *rows]))
    trace_set = TraceSet(str(path))
    next(trace_set.trees())
    assert not trace_set.is_read_at_once


@pytest.mark.parametrize("time", ["time_s", "end_time_s"])
def test_the_logs_of_two_replicas_in_one_file_are_merged_by_time(tmp_path, time):
    rows = [f"{second + shift},100,10" for shift in (0, 0.5) for second in range(1200)]
    trees, _ = table(tmp_path, "\n".join([f"{time},isl,osl", *rows]))
    assert [tree.arrival_s for tree in trees] == [n / 2 for n in range(2400)]


TIED = ["11:59,a,500,1", "12:00,a,1000,1", "12:00,a,2000,1", "12:00,a,3000,1"]


@pytest.mark.parametrize(
    "order", [[0, 1, 2, 3], [3, 2, 1, 0], [1, 2, 3, 0], [3, 2, 1]], ids=lambda order: str(order)
)
def test_tied_rows_of_a_session_keep_their_order_however_the_table_was_sorted(tmp_path, order):
    [tree], notes = table(tmp_path, "\n".join(["time,session,isl,osl", *(TIED[n] for n in order)]))
    lengths = [request.input_tokens for request in tree.requests]
    assert (lengths, notes) == ([500, 1000, 2000, 3000][-len(order) :], [])


def test_tied_rows_that_both_grow_and_shrink_are_noted_unless_the_oldest_is_first(tmp_path):
    rows = [*TIED, "12:00,a,800,1"]
    for saved, notes in ((rows, []), (rows[::-1], ["note"])):
        [tree], skipped = table(tmp_path, "\n".join(["time,session,isl,osl", *saved]))
        assert [request.input_tokens for request in tree.requests] == [500, 1000, 2000, 3000, 800]
        assert [note.reason for note in skipped] == notes


@pytest.mark.parametrize(
    ("times", "lacking"),
    [
        (["23:59:40", "23:59:50", "00:00:10"], "date"),
        (["12:00:20 AM", "12:00:10 AM", "11:59:50 PM"], "date"),
        (["09:00", "17:00", "09:05"], "date"),
        (["Dec 31 23:59:40", "Dec 31 23:59:50", "Jan 01 00:00:10"], "year"),
    ],
)
def test_times_that_may_have_started_again_are_refused(tmp_path, times, lacking):
    with pytest.raises(InputError, match=f"usage.csv:4: time is .* with no {lacking}"):
        table(tmp_path, "\n".join(["time,isl,osl", *(f"{time},7,1" for time in times)]))


@pytest.mark.parametrize("label", ["", "Total", "a Total", "合計"])
@pytest.mark.parametrize(("place", "line"), [(0, ":2"), (3, ":5")])
def test_a_row_of_sums_is_refused_whatever_its_label(tmp_path, label, place, line):
    rows = ["a,1000,10", "b,2000,20", "c,3000,30"]
    rows.insert(place, f"{label},6000,60")
    _, [refusal] = table(tmp_path, "\n".join(["name,isl,osl", *rows]))
    assert (refusal.reason, refusal.origin[-2:]) == ("malformed", line)
    assert "sums of other rows" in refusal.message


def test_a_row_of_sums_at_the_top_is_never_given_out_before_the_rest_is_read(tmp_path):
    trees, [refusal] = table(tmp_path, "name,isl,osl\n,300000,3000\n" + "a,100,1\n" * 3000)
    assert (len(trees), refusal.origin[-2:]) == (3000, ":2")


@pytest.mark.parametrize(
    ("column", "good", "bad"),
    [("finish_reason", "stop", "abort"), ("Success", "TRUE", "FALSE"), ("error", "", "timeout")],
)
def test_a_row_that_says_it_failed_is_left_out(tmp_path, column, good, bad):
    trees, [skipped] = table(tmp_path, f"isl,osl,{column}\n7,1,{good}\n9,2,{bad}")
    assert (len(trees), skipped.reason, skipped.origin[-2:]) == (1, "failed", ":3")


def test_one_column_is_taken_for_a_sum_only_in_the_last_row(tmp_path):
    rows = ["a,64", "b,64", "c,128", "d,256", "Summe,512"]
    trees, [refusal] = table(tmp_path, "\n".join(["prompt,osl", *rows]))
    assert (len(trees), refusal.origin[-2:]) == (4, ":6")


@pytest.mark.parametrize("delimiter", ["\t", ",", ";"])
def test_a_text_file_with_columns_of_unknown_names_is_not_taken_for_prompts(tmp_path, delimiter):
    content = "ctx,gen\r\n1000,10\r\n2000,20\r\n".replace(",", delimiter)
    trees, [refusal] = table(tmp_path, content, "t.txt")
    assert not trees and "--column input=NAME" in refusal.message
    trees, _ = table(tmp_path, content, "t.txt", input="ctx", output="gen")
    assert [tree.requests[0].input_tokens for tree in trees] == [1000, 2000]


@pytest.mark.parametrize(
    "names",
    [
        ["r.jsonl.10", "r.jsonl.2", "r.jsonl.1", "r.jsonl"],
        ["r.jsonl-20260104", "r.jsonl-20260105", "r.jsonl"],
        ["r.jsonl.2026-01-04", "r.jsonl.2026-01-05", "r.jsonl"],
    ],
)
def test_a_folders_rotated_files_are_read_oldest_first(tmp_path, names):
    for tokens, name in enumerate(names, start=1):
        write(tmp_path, [{"input_tokens": tokens, "output_tokens": 1}], name)
    trees, _ = load(tmp_path)
    assert [tree.requests[0].input_tokens for tree in trees] == list(range(1, len(names) + 1))


@pytest.mark.parametrize("delimiter", [",", "\t"])
@pytest.mark.parametrize("max_characters", [100, 10_000])
def test_a_quote_that_is_never_closed_ends_the_reading(
    tmp_path, monkeypatch, delimiter, max_characters
):
    monkeypatch.setattr("treeplay.traces.limits.CELL_CHARACTERS", max_characters)
    content = 'prompt,osl\nWhy?,5\n"Hello,5\n' + "How?,5\n" * 99
    with pytest.raises(InputError, match=r"usage\.csv:3: a quote opens a cell"):
        table(tmp_path, content.replace(",", delimiter))
    csv.field_size_limit(2**17)  # The limit applies to the whole process, so restore it.


@pytest.mark.parametrize("absent", ["", "NaN", "NA", "NULL", "\\N"])
def test_a_word_for_no_value_is_an_empty_cell_and_a_models_case_does_not_count(tmp_path, absent):
    rows = [f"a,Qwen,0,{absent},640,{absent},1", "a,qwen,5,1000,704,640,1", "a,Qwen,9,9,768,704,1"]
    header = "session,model,time_s,latency_ms,isl,cached,osl"
    [tree], skipped = table(tmp_path, "\n".join([header, *rows]))
    assert (outline(tree), skipped) == ([(0, 640, 1, 0), (0, 704, 1, 640), (0, 768, 1, 704)], [])


def test_a_quote_in_a_tab_separated_cell_is_text(tmp_path):
    [tree], _ = table(tmp_path, 'prompt\tosl\n"Hi" she said\t5\n')
    assert sent(tree.requests[0]) == [user('"Hi" she said')]


@pytest.mark.parametrize("ascii_rows", [0, 1500])
@pytest.mark.parametrize(
    ("prompt", "encoding"),
    [
        ("What\u2019s a café?", "cp1252"),
        ("Объясни, почему небо голубое", "cp1251"),
        ("空が青いのはなぜですか", "cp932"),
        ("请解释一下天空为什么是蓝色的", "gbk"),
        ("😀😀 ∑∫ ┌──┐ ☃", "utf-8"),
    ],
)
def test_prompts_are_read_in_excels_local_encoding(tmp_path, prompt, encoding, ascii_rows):
    content = "prompt;response\r\n" + "Hello;Hi\r\n" * ascii_rows + f"{prompt};A place\r\n"
    trees, skipped = table(tmp_path, content.encode(encoding))
    assert (sent(trees[-1].requests[0]), skipped) == ([user(prompt)], [])


PROMPTS = {
    "p.txt": "Name a café.\n\nWhy, then?\n",
    "p.json": json.dumps(["Name a café.", "Why, then?"], indent=1),
    "p.csv": 'prompt\nName a café.\n"Why, then?"\n',
    "p.jsonl": '{"question": "Name a café."}\n{"question": "Why, then?"}',
}


@pytest.mark.parametrize("name", PROMPTS)
def test_each_plain_prompt_is_a_request(tmp_path, name):
    trees, skipped = table(tmp_path, PROMPTS[name], name)
    assert ([sent(tree.requests[0]) for tree in trees], skipped) == (
        [[user("Name a café.")], [user("Why, then?")]],
        [],
    )
    assert not trees[0].requests[0].text.forces_output


@pytest.mark.parametrize(
    ("row", "messages", "tokens"),
    [
        (
            {"text_input": "Describe it.", "ref_output": "It is tall and white."},
            [user("Describe it.")],
            6,
        ),
        ({"prompt": "Describe it.", "output_tokens": 300}, [user("Describe it.")], 300),
        ({"input": "6 times 700?", "output": 4200}, [user("6 times 700?")], 1),
        (
            {"system": "s", "instruction": "Sum.", "input": "1 2", "output": "Three"},
            [system("s"), user("Sum.\n\n1 2")],
            2,
        ),
    ],
)
def test_a_reply_or_a_count_gives_a_prompts_output_length(tmp_path, row, messages, tokens):
    [request] = trees_of(tmp_path, [row])[0].requests
    assert (sent(request), request.output_tokens, request.text.forces_output) == (
        messages,
        tokens,
        True,
    )


def test_flat_prompts_of_one_session_follow_each_other_and_share_their_text(tmp_path):
    first = "user: List the files. " * 20
    rows = [
        {"timestamp": 1750000000000000, "input": first, "output": "ls", "session_id": "s1"},
        {
            "timestamp": 1750000002000000,
            "input": f"{first}\nls\na.txt",
            "output": "One.",
            "session_id": "s1",
        },
    ]
    [tree] = trees_of(tmp_path, rows)
    assert (edges(tree)[1], tree.requests[1].recorded_hit_blocks) == ([(0, 2, False)], 1)


def test_a_list_of_turns_is_a_conversation_with_live_replies(tmp_path):
    [tree] = trees_of(tmp_path, [{"question_id": 81, "turns": ["Write.", "Rewrite."]}])
    assert sent(tree.requests[1]) == [user("Write."), assistant(""), user("Rewrite.")]
    assert tree.requests[1].text.needs_live_reply


DIALOGUE = [user("a"), assistant("b"), user("c"), assistant("d"), user("never sent")]


@pytest.mark.parametrize(
    "rows",
    [
        [DIALOGUE, DIALOGUE],
        [[DIALOGUE, DIALOGUE]],
        [{"trajectory": DIALOGUE}] * 2,
        [{"instance_id": "i", "messages": DIALOGUE}] * 2,
    ],
)
def test_a_list_of_messages_has_a_request_for_each_reply(tmp_path, rows):
    trees = trees_of(tmp_path, rows)
    assert [[sent(request) for request in tree.requests] for tree in trees] == [
        [DIALOGUE[:1], DIALOGUE[:3]]
    ] * 2


def test_swe_agents_history_is_sent_without_its_own_notes(tmp_path):
    messages = [system("Mend."), user("It fails."), assistant("I look.") | {"tool_calls": [CALL]}]
    history = [
        *messages,
        {"role": "tool", "content": "k.py", "tool_call_ids": ["c1"]},
        assistant("Mended."),
    ]
    run = {"trajectory": [], "history": [message | {"agent": "main"} for message in history]}
    (tmp_path / "run.traj").write_text(json.dumps(run, indent=4))
    [tree], _ = load(tmp_path)
    assert list(map(sent, tree.requests)) == [
        messages[:2],
        [*messages, {"role": "tool", "content": "k.py", "tool_call_id": "c1"}],
    ]


def test_mini_swe_agents_usage_and_times_win(tmp_path):
    def reply(at_s, prompt):
        usage = {"prompt_tokens": prompt, "completion_tokens": 70}
        return assistant("ls") | {"extra": {"timestamp": at_s, "response": {"usage": usage}}}

    messages = [
        user("a"),
        reply(10, 640),
        user("b") | {"extra": {"timestamp": 13}},
        reply(17, 800),
        {"role": "exit"},
    ]
    [tree] = trees_of(tmp_path, [{"trajectory_format": "mini-swe-agent-1.1", "messages": messages}])
    assert (outline(tree), edges(tree)[1]) == (
        [(0, 640, 70, 0), (0, 800, 70, 640)],
        [(0, 3, False)],
    )
    assert tree.requests[1].api_time_s == 4


@pytest.mark.parametrize(
    ("more", "waits"),
    [
        ({}, [[], [(0, 0, True)]]),
        (
            {"rounds": 2, "think_time_ms": 500},
            [[], [(0, 0, True)], *[[(0, 0.5, False), (1, 0.5, False)]] * 2],
        ),
    ],
)
def test_an_orchestrator_starts_its_sessions_together_round_after_round(tmp_path, more, waits):
    rows = [{"session_id": "lead", "orchestrator": True, "spawns": ["north", "south"], **more}]
    rows += [{"session_id": name, "turns": [turn(name)]} for name in ("north", "south")]
    assert edges(trees_of(tmp_path, rows)[0]) == waits


def test_aiperf_turns_that_are_whole_prompts_do_not_add_up(tmp_path):
    row = {"context_mode": "message_array_with_responses", "turns": [turn("a"), turn("b")]}
    assert list(map(sent, trees_of(tmp_path, [row])[0].requests)) == [[user("a")], [user("b")]]


def test_a_column_flag_is_refused_for_a_format_that_has_no_use_for_it(tmp_path):
    with pytest.raises(InputError, match="the weka format; leave out --column"):
        load(write(tmp_path, [{"requests": []}]), columns={"time": "t"})
    _, [skipped] = read(tmp_path, [{"colour": 1}])
    assert "--column input=NAME" in skipped.message


def test_prose_with_commas_and_a_batch_of_prompts_are_plain_prompts(tmp_path):
    prompts = ["Name a tree.", "Explain these: question, answer", "Why, then?"]
    for name, content in (
        ("p.txt", "\n".join(prompts)),
        ("p.json", json.dumps({"prompts": prompts})),
    ):
        trees, _ = table(tmp_path, content, name)
        assert [sent(r) for tree in trees for r in tree.requests] == [[user(p)] for p in prompts]


def test_a_failed_row_is_left_out_and_words_do_not_become_a_sessions_name(tmp_path):
    [tree], [skipped] = table(tmp_path, "conversation,isl,osl,status\nprivate,7,1,200\nb,8,0,500")
    assert skipped.reason == "failed" and "private" not in tree.trace_id


@pytest.mark.parametrize("sizes", [[1, 2, 3], [3, 2, 1]])
@pytest.mark.parametrize("apart_s", [0.01, 3])
def test_requests_of_one_session_that_overlap_are_not_put_in_series(tmp_path, sizes, apart_s):
    rows = [f"s,{n * apart_s},10,{640 * size},1" for n, size in enumerate(sizes)]
    [tree], _ = table(tmp_path, "\n".join(["session,time_s,latency_s,isl,osl", *rows]))
    starts_s = sorted(request.recorded_s for request in tree.requests)
    assert (len(tree.agents), starts_s) == (3, pytest.approx([0, apart_s, 2 * apart_s], abs=0.03))


def test_sessions_that_interleave_stay_a_few_runs_of_ids(tmp_path):
    rows = [f"{name},{640 + 64 * n},1" for n in range(300) for name in "ab"]
    first, second = table(tmp_path, "\n".join(["session,isl,osl", *rows]))[0]
    assert len(first.requests[-1].blocks) < 10
    assert set(to_ids(first.requests[-1].blocks)).isdisjoint(to_ids(second.requests[-1].blocks))


def test_cache_counts_above_the_input_are_added_to_it_with_a_note(tmp_path):
    trees, [note] = table(tmp_path, "isl,osl,cache_read,cache_write\n4,1,0,900\n500,1,300,100")
    assert [tree.requests[0].input_tokens for tree in trees] == [
        904,
        900,
    ] and "added" in note.message


def test_a_token_count_overrides_a_preview_of_the_prompt(tmp_path):
    [tree], [note] = table(tmp_path, "prompt,input_tokens,output_tokens\nMend the...,5000,9")
    assert (tree.requests[0].text, outline(tree), note.reason) == (None, [(0, 5000, 9, 0)], "note")


def test_packed_dates_and_cells_that_stand_for_no_session(tmp_path):
    trees, _ = table(
        tmp_path, "ts,session,isl,osl\n20260131120059,NULL,7,1\n20260131120101,NULL,8,2"
    )
    assert rows_of(trees) == [(0, 7, 1), (2, 8, 2)]


def test_a_cell_that_holds_messages_as_json_is_sent_as_messages(tmp_path):
    pandas.DataFrame([{"input": json.dumps(DIALOGUE[:3])}]).to_csv(tmp_path / "a.csv")
    assert sent(load(tmp_path / "a.csv")[0][0].requests[0]) == DIALOGUE[:3]
