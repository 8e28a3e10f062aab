"""From --serve and --vary to the words of a command, and from its output to a log."""

import io
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from treeplay.cli.run import build_parser
from treeplay.errors import InputError
from treeplay.experiments.options import OPTIONS, Options
from treeplay.option import read_values
from treeplay.replay import provenance
from treeplay.servers.launch import command, log
from treeplay.servers.secrets import Secrets
from treeplay.store.folder import to_json
from treeplay.values import as_one_value, varied


def options(*flags):
    return Options(vars(build_parser().parse(["--workload", "1k1k", *flags])))


@pytest.mark.parametrize(
    ("template", "value", "words"),
    [
        ("run --tag {x}", "a b; rm -rf $HOME", ["run", "--tag", "a b; rm -rf $HOME"]),
        ("run --tag=v{x}.0 {x}", "1", ["run", "--tag=v1.0", "1"]),
        ("""run '{"a": {"b": {x}}}' {y} {}""", "2", ["run", '{"a": {"b": 2}}', "{y}", "{}"]),
        ("sh -c 'echo ${x}'", "2", ["sh", "-c", "echo ${x}"]),
        ("run {x}", "{port}", ["run", "{port}"]),
        ("run {x} '' --last", "", ["run", "", "--last"]),
        ("A={x} run", "1", ["env", "A=1", "run"]),
        ("run \\\n  --a {x} \\\r\n --b\n --c", "1", ["run", "--a", "1", "--b", "--c"]),
    ],
)
def test_a_value_stays_in_its_word_and_other_braces_stay(template, value, words):
    assert command.filled(template, {"x": value, "port": "1"}) == words


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("x=a, b ,c", ["a", "b", "c"]),
        ("x=,--flag", ["", "--flag"]),
        ('x={"a":1,"b":[2,3]},{}', ['{"a":1,"b":[2,3]}', "{}"]),
        (r"x=0\,1,2\,3", ["0,1", "2,3"]),
        ("x=a\r\nb\r\n", ["a", "b"]),
        ("x=a=1,a=2", ["a=1", "a=2"]),
    ],
)
def test_values_are_split_as_people_write_them(text, values):
    assert varied(text) == ("x", values)


@given(st.lists(st.text('ab,[]{}\\" ', max_size=6).map(str.strip), min_size=1, max_size=3))
def test_the_values_of_a_table_stay_whole(values):
    assert read_values(OPTIONS, {"vary": {"x": values}})["vary"] == [("x", values)]
    assert varied(f"x={as_one_value(values[0])}") == ("x", values[:1])


def test_a_config_file_gives_lists_that_the_command_line_replaces_by_name(tmp_path):
    (tmp_path / "a.toml").write_text(
        'serve = ["echo", "two words", "{port}"]\nbudget = "1h"\n'
        '[vary]\nmem = [0.8, 0.9]\nchunk = "1,2"\nextra = [{a = 1}]\n'
    )
    found = options("--config", str(tmp_path / "a.toml"), "--vary", "chunk=3")
    assert found.varied == {"mem": ["0.8", "0.9"], "chunk": ["3"], "extra": ['{"a": 1}']}
    assert shlex.split(found.first.serve) == ["echo", "two words", "{port}"]
    assert found.bounds.budget is None  # it is not an experiment


@pytest.mark.parametrize(
    ("flags", "port"),
    [
        (["--serve", "echo --port 8123"], 8123),
        (["--serve", "echo"], 30000),
        (["--serve", "echo -p 9000:8123 --port 8123"], 30000),
        (["--serve", "echo {port}", "--url", "127.0.0.1:8124"], 8124),
    ],
)
def test_the_port_is_that_of_the_url_or_of_the_command(flags, port):
    assert command.values_of(options(*flags).first)["port"] == str(port)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--vary", "x=1,2"], "--vary needs --serve"),
        (["--serve", "echo", "--sim"], "exclude each other"),
        (["--serve", "echo 'a"], "check its quotes"),
        (["--serve", "no-such-program"], "there is no program"),
        (["--serve", "echo a && echo b"], "no shell runs it"),
        (["--serve", "echo a > log"], "no shell runs it"),
        (["--serve", "echo --port $PORT"], r"write \{port\}"),
        (["--serve", "sh -c 'echo {x}'", "--vary", "x=a;b"], r'write "\$X"'),
        (["--serve", "env ssh node run {x}", "--vary", "x=a b"], "a shell would read"),
        (["--serve", "echo", "--vary", "path=a,b"], r"would replace \$PATH"),
        (["--serve", "echo", "--vary", "conc=1,2"], "give these values to --conc"),
        (["--serve", "echo", "--vary", "a-b=1", "--vary", "a_b=2"], "given twice"),
        (["--serve", "echo", "--vary", "x=1", "--label", "x=2"], "makes a label"),
        (["--serve", "echo", "--vary", "hf_token=abcd1234,efgh5678"], "looks like a secret"),
        (["--serve", "echo --api-key {k}", "--vary", "k=abcd,efgh"], "looks like a secret"),
        (["--serve", "echo", "--vary", "x={a,b"], "not closed"),
        (["--serve", "echo", "--vary", "x=1,2", "--ramp", "--conc", "1,2"], "treeplay tune"),
    ],
)
def test_what_cannot_work_is_refused_with_its_remedy(flags, words):
    with pytest.raises(InputError, match=words):
        options(*flags)


def scrubbed(text, secrets=None):
    written = io.BytesIO()
    log.copy_scrubbed(io.BytesIO(text), written, secrets or Secrets())
    return written.getvalue().decode()


def test_the_log_loses_secrets_that_are_known_named_or_shaped_like_one(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "from-the-environment")
    found = options("--serve", "echo --admin-api-key 'in, the command'")
    lines = [
        "bare from-the-environment and in, the command",
        "+ export HUB_TOKEN=named-in-the-log",
        "later bare: named-in-the-log",
        "Authorization: Bearer abc123def456",
        "using hf_" + "a1" * 17,
        "{'api_key': None, 'hf_chat_template_name': None, 'max_total_tokens': 4096}",
    ]
    assert scrubbed("\n".join(lines).encode(), Secrets.of(found.first, found.credentials)) == (
        "bare <redacted> and <redacted>\n+ export HUB_TOKEN=<redacted>\nlater bare: <redacted>\n"
        f"Authorization: Bearer <redacted>\nusing <redacted>\n{lines[-1]}\n"
    )


def test_a_header_or_a_token_in_a_command_is_not_saved():
    token = "hf_" + "a1" * 17
    found = options(
        "--serve", "echo", "--serve-stop", f"echo -H 'Authorization: Bearer abcd1234' {token}"
    )
    saved = to_json(provenance.manifest(found.first, Secrets.of(found.first, found.credentials)))
    assert b"abcd1234" not in saved and token.encode() not in saved


@pytest.mark.parametrize(
    "line", [r"+ echo 'Args(api_key='\''sesame'\'')'", "+ docker login -u me -p sesame registry"]
)
def test_a_shells_trace_gives_away_no_secret(line):
    assert "sesame" not in scrubbed(line.encode())


def test_the_log_takes_bars_colours_bad_bytes_and_endless_lines():
    text = scrubbed(b"1%\r2%\r\n\x1b[31mred\x1b[0m \xff\n" + b"word " * 20_000 + b"\nend")
    *first, long, last = text.splitlines()
    assert (first, last) == (["1%", "2%", "red \ufffd"], "end")
    assert long.endswith("word ...") and len(long) < 33_000


def test_the_telling_line_is_the_cause_and_not_the_clean_up():
    lines = [
        "[2026-01-01 10:00:00 TP0] Scheduler hit an exception: Traceback (most recent call last):",
        '    raise ValueError("out of memory, perhaps")',
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB",
        "ConnectionError: the scheduler is gone",
        "[2026-01-01 10:00:01] Received sigquit from a child process.",
    ]
    assert log.telling_line(lines).startswith("OutOfMemoryError: CUDA out of memory. Tried")
    assert log.telling_line(lines[:2] + lines[3:]) == "ConnectionError: the scheduler is gone"
    assert log.telling_line(["loading", "Killed"]) is None
