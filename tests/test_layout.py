"""Imports run one way, and the manual names all that the product offers."""

import ast
import importlib.util
from pathlib import Path

import pytest

import pytest_dataloader
from pytest_dataloader.model.codes import CODES
from pytest_dataloader.model.settings import DECLARED

PACKAGE = Path(pytest_dataloader.__file__).parent
DOCS = Path(__file__).parents[1] / "docs"
LAYERS = [
    {"__init__", "__main__"},
    {"plugin", "cli", "api"},
    {"repro"},
    {"report", "sizing"},
    {"runner"},
    {"engine", "diagnose"},
    {"shm"},
    {"model"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def imports():
    """Pairs of a part of the package and a module that it imports, at any depth of its code."""
    for file in PACKAGE.rglob("*.py"):
        parts = file.relative_to(PACKAGE.parent).with_suffix("").parts
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from ((parts[1], alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                relative = "." * node.level + (node.module or "")
                module = importlib.util.resolve_name(relative, ".".join(parts[:-1]))
                yield from ((parts[1], f"{module}.{alias.name}") for alias in node.names)


def test_imports_run_one_way():
    ours = {
        (part, name.split(".")[1])
        for part, name in imports()
        if name.startswith("pytest_dataloader.")
    }
    assert ("runner", "engine") in ours
    assert [(a, b) for a, b in ours if a != b and DEPTH[a] >= DEPTH[b]] == []


@pytest.mark.parametrize(
    ("library", "users"), [("pytest", {"plugin"}), ("torch", {"engine", "repro"})]
)
def test_who_imports_a_library(library, users):
    assert {
        part for part, name in imports() if name.partition(".")[0].strip("_") == library
    } == users


@pytest.mark.parametrize(("page", "names"), [("findings.md", CODES), ("settings.md", DECLARED)])
def test_the_manual_is_complete(page, names):
    text = (DOCS / page).read_text()
    assert [name for name in names if f"`{name}`" not in text] == []
