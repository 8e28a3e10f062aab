"""Test how --serve and --vary become the words of a command."""

import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from treeplay.cli.commands.run import build_parser
from treeplay.errors import InputError
from treeplay.experiments.grid import read_options
from treeplay.experiments.options import OPTIONS
from treeplay.option import read_values
from treeplay.replay import provenance
from treeplay.servers.launch import command
from treeplay.servers.redaction.secrets import Secrets
from treeplay.store.encoding import to_json
from treeplay.values import escape_vary_value, varied


def options(*flags):
    return read_options(vars(build_parser().parse(["--workload", "1k1k", *flags])))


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
    assert command.fill_command(template, {"x": value, "port": "1"}) == words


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
    assert varied(f"x={escape_vary_value(values[0])}") == ("x", values[:1])


def test_a_config_file_gives_lists_that_the_command_line_replaces_by_name(tmp_path):
    (tmp_path / "a.toml").write_text(
        'serve = ["echo", "two words", "{port}"]\nbudget = "1h"\n'
        '[vary]\nmem = [0.8, 0.9]\nchunk = "1,2"\nextra = [{a = 1}]\n'
    )
    found = options("--config", str(tmp_path / "a.toml"), "--vary", "chunk=3")
    assert found.varied == {"mem": ["0.8", "0.9"], "chunk": ["3"], "extra": ['{"a": 1}']}
    assert shlex.split(found.first_settings.serve) == ["echo", "two words", "{port}"]
    assert found.experiment_options.budget is None  # it is not an experiment


@pytest.mark.parametrize(
    ("flags", "port"),
    [
        (["--serve", "echo --port 8123"], 8123),
        (["--serve", "echo"], 30000),
        (["--serve", "PORT=8123 echo"], 8123),
        (["--serve", "echo -p 4 --port=8123"], 8123),
        (["--serve", "sh -c 'mkdir -p logs && serve --port 8123; echo'"], 8123),
        (["--serve", "echo {port}", "--url", "127.0.0.1:8124"], 8124),
    ],
)
def test_the_port_is_that_of_the_url_or_of_the_command(flags, port):
    assert command.placeholder_values(options(*flags).first_settings)["port"] == str(port)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--vary", "x=1,2"], "--vary needs --serve"),
        (["--serve", "env docker run --publish=8000:9000 image --port 9000"], "give it with --url"),
        (["--serve", "sh -c 'podman run -p8000:9000 image'"], "through podman"),
        (["--serve", "env srun -p gpu serve --port {port}"], "through srun"),
        (["--serve", "sh -c 'worker --port 8001 & router --port 8000'"], "several ports"),
        (["--serve", "echo sglang:{imge}", "--vary", "image=a,b"], r"nothing fills \{imge\}"),
        (["--serve", "sh -c 'echo {imge}'", "--vary", "image=a,b"], r"nothing fills \{imge\}"),
        (["--serve", "echo", "--serve-stop", "echo {name}"], "--serve-stop: nothing fills"),
        (["--serve", "echo", "--sim"], "exclude each other"),
        (["--serve", "echo 'a"], "check its quotes"),
        (["--serve", "no-such-program"], "there is no program"),
        (["--serve", "echo a && echo b"], "no shell runs the command"),
        (["--serve", "echo a > log"], "no shell runs the command"),
        (["--serve", "echo --port $PORT"], r"write \{port\}"),
        (["--serve", "sh -c 'echo {x}'", "--vary", "x=a;b"], r'write "\$X"'),
        (
            ["--serve", "env ssh node run {x}", "--vary", "x=a b", "--url", "node:1"],
            "a shell would read",
        ),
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


def test_a_header_or_a_token_in_a_command_is_not_saved():
    token = "hf_" + "a1" * 17
    found = options(
        "--serve", "echo", "--serve-stop", f"echo -H 'Authorization: Bearer abcd1234' {token}"
    )
    saved = to_json(
        provenance.manifest(
            found.first_settings, Secrets.of(found.first_settings, found.credentials)
        )
    )
    assert b"abcd1234" not in saved and token.encode() not in saved


def test_a_script_is_known_by_its_content(tmp_path):
    script, output = tmp_path / "serve.sh", tmp_path / "out.txt"
    settings = options("--serve", f"sh -c 'sh {script} > {output}'").first_settings
    digests = []
    for text in ("serve --fast", "serve --fast", "serve --slow"):
        script.write_text(text)
        output.write_text(str(len(digests)))
        digests.append(list(command.script_digests(settings).values()))
    assert len(digests[0]) == 1 and digests[0] == digests[1] != digests[2]
