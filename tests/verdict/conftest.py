import functools
import json

import pytest

from tests.verdict.simulated_runs import simulate, slower
from treeplay.cli.main import main

NEW_IMAGE = {f"new_option_{n}": [None, False, True, 0][n % 4] for n in range(40)}
NEW_IMAGE["enable_w4a4_mxfp4_megamoe"] = False
SERVERS = {
    "base": {},
    "again": {},
    "step_time": {"speed": slower(1.078), "flags": NEW_IMAGE},
    "accept_length": {"speed": {"accept_length": 2.2}},
    "prefix_hit": {"engine": {"max_total_tokens": 64_000}},
    "prefill_speed": {"speed": {"prefill_tok_s": 25_000}},
    "queueing": {"engine": {"max_running_requests": 4}},
}


@pytest.fixture(scope="session")
def run_of(tmp_path_factory):
    @functools.cache
    def run(name):
        seed = list(SERVERS).index(name)
        return simulate(tmp_path_factory.mktemp("runs") / name, seed, **SERVERS[name])

    return run


@pytest.fixture
def command(capsys):
    """Run a command, and return its exit code with its JSON, its text or its error message."""

    def run(*args, text=False):
        code = main([*map(str, args), *([] if text else ["--json"])])
        out, err = capsys.readouterr()
        if code == 2:
            return code, err
        return code, out if text else json.loads(out)

    return run
