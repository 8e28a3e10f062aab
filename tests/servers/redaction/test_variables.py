"""Test what is saved, compared and shown of a server's environment."""

import hashlib

import pytest

from tests.metrics.runs import any_result, changed, request, write_run
from tests.support import as_json
from treeplay.cli.main import main
from treeplay.errors import InputError
from treeplay.metrics.differences import differences
from treeplay.replay.provenance import manifest
from treeplay.servers.environment import add_env_and_check_requirements, read_server_env
from treeplay.servers.redaction.secrets import Secrets
from treeplay.settings import Credentials, Settings
from treeplay.store.encoding import to_json
from treeplay.store.manifest import ServerFacts

SECRETS = {
    "HF_TOKEN_READ": "hf_madeup111",
    "MYSQL_PWD": "hunter2",
    "REDIS_PW": "48213",
    "ADMIN_PIN": "73915",
    "DBPASS": "61842",
    "DOOR": "482913",
    "SSH_KEY_BASE64": "bWFkZXVwMzMz",
    "ALERTS": "https://hooks.test/T1/madeup444",
    "DB": "postgres://u:made/up555@db.test/x",
    "X_HEADERS": "Authorization=Bearer madeup666",
    "WALLET": "correct horse battery staple",
}


def saved(env, flags=None, **options):
    settings, facts = Settings(**options), ServerFacts(flags=flags or {})
    secrets = Secrets.of(settings, Credentials(api_key="sk-madeup777"))
    add_env_and_check_requirements(facts, env, settings, secrets)
    return manifest(settings, secrets, facts)


def leaked(text):
    return [value for value in SECRETS.values() if value in text]


def changes(*envs):
    found = differences(*(changed(any_result(), server__env=env) for env in envs))
    return [(change.key, change.base, change.new) for change in found]


def test_no_secret_is_saved_whatever_its_name_even_if_a_flag_repeats_it():
    run = saved(SECRETS, {"hub": "hf_madeup111"})
    assert list(run.server.env) == list(SECRETS)
    assert leaked(to_json(run.server).decode()) == []


def test_numbers_and_switches_stay_in_the_clear():
    values = ["", "0", "True", "off", "0.85", "-1", "30000", "1048576", "0,1,2", "12.4.1", "512M"]
    env = {f"SGLANG_MAX_TOKENS_{place}": value for place, value in enumerate(values)}
    assert saved(env).server.env == env


def test_what_is_saved_of_a_pin_fits_dozens_of_others():
    hash_byte = hashlib.sha256(b"4821").hexdigest()[:2]
    assert saved({"A_PIN": "4821"}).server.env == {"A_PIN": f"<redacted:{hash_byte}>"}
    assert sum(hashlib.sha256(b"%04d" % n).hexdigest()[:2] == hash_byte for n in range(10**4)) > 20


def test_a_pattern_shows_all_but_credentials_and_a_whole_name_shows_those_too():
    env = {"S_KERNEL": "fa3", "S_KEY": "abc", "S_DB": SECRETS["DB"], "S_OWN": "x sk-madeup777"}
    env |= {"ROUTE_KEY": "by-session-1", "OTHER": "fa3"}
    kept = saved(env, show_env=("S_*", "ROUTE_KEY", "S_OWN")).server.env
    assert [name for name in env if kept[name] == env[name]] == ["S_KERNEL", "ROUTE_KEY"]


def test_a_hidden_value_is_seen_to_change_between_two_machines():
    first, same, other = (saved(SECRETS | {"MYSQL_PWD": pw}).server.env for pw in "aab")
    assert changes(first, same) == []
    assert changes(first, other) == [("MYSQL_PWD", "<redacted>", "<redacted>")]


def test_a_run_that_saved_values_in_the_clear_is_compared_without_showing_them():
    old = SECRETS | {"HF_TOKEN": "<redacted>", "URL": "x://<redacted>@h", "bWFkZXVw": "="}
    old |= {"A": "1 # on", "K": "fa3 # fast", "Q": "'a # b' # it's"}
    now = SECRETS | {"HF_TOKEN": "hf_1234", "URL": "x://u:p@h", "A": "1", "K": "fa3", "Q": "a # b"}
    assert changes(old, saved(now).server.env) == []
    assert changes(old, saved(now | {"DOOR": "7"}).server.env) == [("DOOR", "<redacted>", "7")]
    assert changes(old, old | {"DB": "other"}) == [("DB", "<redacted>", "<redacted>")]


def test_the_report_of_an_unredacted_run_shows_no_secret(tmp_path, capsys):
    write_run(tmp_path, [request()], facts=ServerFacts(env=SECRETS))
    main(["report", str(tmp_path), "--json"])
    shown, page = capsys.readouterr().out, (tmp_path / "report.html").read_text()
    assert "MYSQL_PWD" in shown and "MYSQL_PWD" in page
    assert leaked(shown + page.partition('id="plotly"')[0]) == []


def test_a_requirement_matches_the_true_value_and_does_not_show_it():
    run = saved(SECRETS, require=(("MYSQL_PWD", "hunter2"), ("env.ALERTS", "https://hooks.*")))
    assert "hunter2" not in to_json(run).decode()
    for key in ("MYSQL_PWD", "ALERTS"):
        with pytest.raises(InputError, match=r"is not met: its value is hidden$"):
            saved(SECRETS, require=((key, "<redacted*"),))


def test_a_label_is_hidden_only_if_it_could_be_a_secret():
    plain = {"pass": "2", "auth": "basic", "cache_pass": "warm", "key": "v2"}
    run = saved(None, label=plain | {"token": "hf_madeup111", "password": "2"})
    assert run.labels == plain | {"token": "<redacted>", "password": "<redacted>"}
    before = changed(any_result(), labels={"pass": "<redacted>"})
    assert as_json(differences(before, changed(any_result(), labels={"pass": "2"}))) == []


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("B = 2\nexport C =  'x y'\nD= 3\n", {"B": "2", "C": "x y", "D": "3"}),
        ("A=1 # one\nB='a # b' # it's\nC= # none\n", {"A": "1", "B": "a # b", "C": ""}),
        ("A=#fff\nB=http://h/#top\n", {"A": "#fff", "B": "http://h/#top"}),
        ("# mine\nPATH=/bin # short\n", {"PATH": "/bin"}),
        ("PATH=/bin\nA=issue #12\n", {"PATH": "/bin", "A": "issue #12"}),
        ("_=e\nPWD=/\nA=a # b\nx = 1\n", {"_": "e", "PWD": "/", "A": "a # b"}),
        ('PATH=/x\nHOME=/h\nA="1"\n', {"PATH": "/x", "HOME": "/h", "A": "1"}),
        ("PATH=/x\nHOME=/h\nexport A=1\n", {"PATH": "/x", "HOME": "/h", "A": "1"}),
        ("A=a # b\0", {"A": "a # b"}),
        ("KEY=bWFk\nZXVwMzM=\nA=\n", {"KEY": "bWFk", "A": ""}),
    ],
)
def test_a_dotenv_file_has_comments_and_the_output_of_env_has_none(tmp_path, content, expected):
    (tmp_path / "env").write_text(content)
    assert read_server_env(str(tmp_path / "env")) == expected
