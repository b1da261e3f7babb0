"""Lets a new interpreter import the same modules as the test run."""

from __future__ import annotations

import importlib.abc
import importlib.machinery
import importlib.util
import sys
from collections.abc import Mapping
from typing import Any

from pytest_dataloader.model import changes

#: Code that begins a command. Collecting garbage would take a fifth of torch's import, and free
#: almost nothing. Freezing and thawing puts all of it in the oldest generation, with no search.
IMPORT_TORCH = "import gc; gc.disable(); import torch; gc.freeze(); gc.unfreeze(); gc.enable(); "


def python_command(code: str, *args: str) -> list[str]:
    """Plain `python -c` would look in the working folder first, and may find another copy there."""
    path = [str(folder) for folder in sys.path]
    return [sys.executable, "-c", f"import sys; sys.path[:] = {path!a}; {code}", *args]


class _ByFile(importlib.abc.MetaPathFinder):
    def __init__(self, files: Mapping[str, str]) -> None:
        self._files = files

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        if name in self._files:
            return importlib.util.spec_from_file_location(name, self._files[name])
        return None


class _EmptyParents(_ByFile):
    """The last resort for the packages above such a module, which may be mere folder names."""

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        if any(known.startswith(f"{name}.") for known in self._files):
            return importlib.machinery.ModuleSpec(name, None, is_package=True)
        return None


@changes.repair(
    "pytest imports test modules in ways that a spawned worker cannot repeat.",
    test="test_datasets_in_test_files_and_conftests_reach_spawned_workers",
)
def make_importable(files: Mapping[str, str]) -> None:
    if files:
        sys.meta_path.insert(0, _ByFile(files))
        sys.meta_path.append(_EmptyParents(files))
