"""The layers and the names of docs/architecture.md."""

import ast
import graphlib
import subprocess
import sys

import pytest

from tests.support import ROOT

PACKAGE = ROOT / "treeplay"
SHARED = {"__version__", "child", "errors", "file_limit", "option", "values"}
LAYERS = [
    *("settings", "store", "traces", "profiles", "wire", "servers", "replay", "metrics", "verdict"),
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


def import_graph(package):
    """Map each module to those that it imports, also inside functions and for type checking."""
    paths = {}
    for path in package.rglob("*.py"):
        name = ".".join(path.relative_to(package.parent).with_suffix("").parts)
        paths[name.removesuffix(".__init__")] = path
    graph = {name: set() for name in paths}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            for alias in node.names if isinstance(node, ast.ImportFrom) else ():
                submodule = f"{node.module}.{alias.name}"
                graph[name].add(submodule if submodule in paths else node.module)
    return graph


def test_no_modules_import_each_other():
    graph = import_graph(PACKAGE)
    del graph["treeplay"]  # It loads the API on first use, and others take its version from it.
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > len(graph)


def test_an_import_cycle_is_noticed(tmp_path):
    (package := tmp_path / "p").mkdir()
    (package / "a.py").write_text("from p import b")
    (package / "b.py").write_text("def f():\n    from p.a import name")
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(import_graph(package)).prepare()


def test_a_plain_run_loads_neither_the_verdict_nor_the_pages_before_its_load():
    code = (
        "import sys, treeplay.cli.terminal.progress, treeplay.experiments.execution.runner\n"
        "print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert "treeplay.replay.replayer" in loaded
    assert not {"treeplay.verdict", "treeplay.reports.html", "scipy", "rich"} & set(loaded)


def test_the_simulator_shares_nothing_with_the_client_but_plumbing():
    assert ours_in("sim") <= {*SHARED, "sim"}


@pytest.mark.parametrize("package", ["replay/schedule", "wire"])
def test_the_scheduler_and_the_parsers_know_no_socket(package):
    names = set(imports_in(package))
    assert not {name.split(".")[0] for name in names} & {"aiohttp", "socket", "ssl", "uvloop"}
    assert not any(name.startswith(("treeplay.servers", "treeplay.replay.send")) for name in names)
