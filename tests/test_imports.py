"""Imports run only downward through the layers, and the only cycle is within the language."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LAYERS = [
    ["errors", "validation", "interruption", "_startup", "_version"],
    ["graph", "primitives", "ops"],
    ["compiler"],
    ["program"],
    ["runtime", "backend"],
    ["nn", "optim", "losses", "random", "parallel"],
    ["debug", "interop"],
    ["__init__"],
    ["charlm", "cli", "__main__"],
    ["graphc_kernels"],
    ["graphc_backends"],
]
LEVEL = {package: level for level, packages in enumerate(LAYERS) for package in packages}
SOURCES = [path for folder in ("graphc", "kernels", "backends") for path in (ROOT / folder).rglob("*.py")]


def package_of(module):
    top, *rest = module.split(".")
    return top if top != "graphc" else rest[0] if rest and rest[0] in LEVEL else "__init__"


def imports(path):
    """The packages that a file imports anywhere, even inside a function or only for type checking."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [prefix + alias.name for alias in node.names]
            yield from (package_of(name) for name in names if name.startswith("graphc"))


def edges():
    for path in SOURCES:
        _, own, *_ = path.relative_to(ROOT).with_suffix("").parts
        yield from ((own, other, path) for other in imports(path) if other != own)


def test_no_import_runs_upward():
    assert [f"{path} imports {other}" for own, other, path in edges() if LEVEL[other] > LEVEL[own]] == []


def test_packages_form_no_cycle_outside_the_language():
    sorter = graphlib.TopologicalSorter()
    for own, other, _ in edges():
        if not LEVEL[own] == LEVEL[other] == LEVEL["graph"]:
            sorter.add(own, other)
    sorter.prepare()  # raises on a cycle
    assert "errors" in sorter.get_ready()


@pytest.mark.parametrize("heavy", ["numba", "cupy", "torch", "typer"])
def test_importing_graphc_is_light(heavy):
    script = f"import sys, graphc; sys.exit({heavy!r} in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
