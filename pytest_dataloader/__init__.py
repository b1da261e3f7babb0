"""Reproduce, diagnose and regression-test PyTorch DataLoader worker errors.

Every pytest run imports this file, so each name is imported on first use.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api import check, run, size
    from .model.cell import Cell
    from .model.errors import UsageError
    from .model.result import Finding, LoaderFailure, Result
    from .model.sizing import Sizing
    from .plugin.fixture import LoaderFixture

__all__ = [
    "Cell",
    "Finding",
    "LoaderFailure",
    "LoaderFixture",
    "Result",
    "Sizing",
    "UsageError",
    "check",
    "run",
    "size",
]

_HOMES = {
    "Cell": "model.cell",
    "Finding": "model.result",
    "LoaderFailure": "model.result",
    "LoaderFixture": "plugin.fixture",
    "Result": "model.result",
    "Sizing": "model.sizing",
    "UsageError": "model.errors",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES.get(name, 'api')}", __name__), name)
