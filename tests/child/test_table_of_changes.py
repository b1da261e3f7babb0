"""Each change to a process is declared where it is made, and has a test."""

import ast
import importlib
import re
from pathlib import Path

import aimed

import pytest_dataloader
from pytest_dataloader.model import changes

PACKAGE = Path(pytest_dataloader.__file__).parent
#: The calls that patch a function, hear Python's events, or ask the kernel for something lasting.
CHANGING = re.compile(
    r"(patches\.(wrap|replace)|\.hooked\w*|torch_internals\.around_\w+|addaudithook|files\.listen)\("
    r"|libc\.call\('(mount|madvise)'"
)
#: These only offer a patch to their callers. The logger runs in a reproducer, which is no cell.
OFFERING = {
    "compat/child_processes.py",
    "compat/loader_hooks.py",
    "compat/opened_files.py",
    "compat/torch_internals.py",
    "features/repro/child/logger/sitecustomize.py",
}


def undeclared(source):
    """The definitions that change something, and that no declared one of their file leads to."""
    kinds = ast.FunctionDef, ast.ClassDef
    texts = {each.name: ast.unparse(each) for each in ast.parse(source).body if type(each) in kinds}
    covered = [name for name, text in texts.items() if "@changes." in text]
    for name in covered:
        used = set(re.findall(r"\w+", texts[name])) & texts.keys()
        covered += used - set(covered)
    return [name for name, text in texts.items() if CHANGING.search(text) and name not in covered]


def test_every_patch_is_declared():
    files = {file.relative_to(PACKAGE).as_posix(): file for file in PACKAGE.rglob("*.py")}
    found = {name: undeclared(file.read_text()) for name, file in files.items()}
    assert {name: each for name, each in found.items() if each and name not in OFFERING} == {}


def test_a_patch_with_no_declaration_is_noticed():
    helper = "def helper(): patches.wrap(os, 'fork', tap)\n"
    assert undeclared(helper) == ["helper"]
    assert undeclared(helper + "@changes.tap('why', test='it')\ndef install(): helper()") == []


def test_each_change_has_its_test():
    for file in PACKAGE.rglob("*.py"):
        if "@changes." in file.read_text():
            parts = file.relative_to(PACKAGE.parent).with_suffix("").parts
            importlib.import_module(".".join(parts))
    text = "".join(file.read_text() for file in Path(__file__).parents[1].rglob("test_*.py"))
    tests = {*re.findall(r"def (test_\w+)", text), *aimed.LOADERS}
    assert {change.kind for change in changes.TABLE} == {"condition", "tap", "repair", "experiment"}
    assert [change.test for change in changes.TABLE if change.test not in tests] == []
