"""The layers of docs/architecture.md."""

import ast

import pytest

from tests.support import ROOT

PACKAGE = ROOT / "treeplay"


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("package", ["traces", "sim"])
def test_a_package_imports_only_the_layers_below_it(package):
    paths = list((PACKAGE / package).rglob("*.py"))
    ours = {
        n.split(".")[1] for path in paths for n in imports_of(path) if n.startswith("treeplay.")
    }
    assert ours - {"errors", "__version__"} == {package}
