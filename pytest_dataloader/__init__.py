"""Reproduce, diagnose and regression-test PyTorch DataLoader worker errors.

Every pytest run imports this file, so each name is imported on first use.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytest_dataloader.api import check, run, scan, size
    from pytest_dataloader.checks.registry import Check
    from pytest_dataloader.checks.trace import Trace
    from pytest_dataloader.features.scan.result import Scan
    from pytest_dataloader.features.sizing.result import Sizing
    from pytest_dataloader.model.adapter import Adapter
    from pytest_dataloader.model.cell import Cell
    from pytest_dataloader.model.errors import UsageError
    from pytest_dataloader.model.result import Finding, LoaderFailure, Result
    from pytest_dataloader.plugin.fixture import LoaderFixture

__version__ = "0.2.0"

__all__ = [
    "Adapter",
    "Cell",
    "Check",
    "Finding",
    "LoaderFailure",
    "LoaderFixture",
    "Result",
    "Scan",
    "Sizing",
    "Trace",
    "UsageError",
    "check",
    "run",
    "scan",
    "size",
]

_HOMES = {
    "Adapter": "model.adapter",
    "Cell": "model.cell",
    "Check": "checks.registry",
    "Finding": "model.result",
    "LoaderFailure": "model.result",
    "LoaderFixture": "plugin.fixture",
    "Result": "model.result",
    "Scan": "features.scan.result",
    "Sizing": "features.sizing.result",
    "Trace": "checks.trace",
    "UsageError": "model.errors",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES.get(name, 'api')}", __name__), name)
