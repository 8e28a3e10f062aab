"""The layers and the names of docs/architecture.md."""

import ast

import pytest

from tests.support import ROOT

PACKAGE = ROOT / "treeplay"
SHARED = {"__version__", "child", "errors", "file_limit", "option", "values"}
LAYERS = [
    *("settings", "store", "traces", "wire", "servers", "replay", "metrics", "verdict"),
    *("reports", "experiments", "record", "api", "cli"),
]


def imports_in(name):
    paths = [*(PACKAGE / name).rglob("*.py"), *PACKAGE.glob(f"{name}.py")]
    assert paths
    for node in (node for path in paths for node in ast.walk(ast.parse(path.read_text()))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{name} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def ours_in(name):
    return {each.split(".")[1] for each in imports_in(name) if each.startswith("treeplay.")}


def test_every_package_has_its_place():
    found = {path.stem for path in PACKAGE.iterdir() if path.name[0] != "_"} - {"py"}
    assert found == {*LAYERS, *SHARED, "sim"} - {"__version__"}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_package_imports_only_those_before_it(layer):
    may_simulate = {"sim"} if layer in ("experiments", "cli") else set()
    assert ours_in(layer) <= {*SHARED, *LAYERS[: LAYERS.index(layer) + 1], *may_simulate}


def test_the_simulator_shares_nothing_with_the_client_but_plumbing():
    assert ours_in("sim") <= {*SHARED, "sim"}


@pytest.mark.parametrize("package", ["replay/schedule", "wire"])
def test_the_scheduler_and_the_parsers_know_no_socket(package):
    names = set(imports_in(package))
    assert not {name.split(".")[0] for name in names} & {"aiohttp", "socket", "ssl", "uvloop"}
    assert not any(name.startswith(("treeplay.servers", "treeplay.replay.send")) for name in names)
