"""What the plugin's parts hand each other through pytest's config and its test reports."""

from __future__ import annotations

from typing import Any

import pytest

#: The runs of the test that is in progress, in their JSON form.
RUNS = pytest.StashKey[list[dict[str, Any]]]()
#: The terminal, which stays reachable while a test's output is captured.
TERMINAL = pytest.StashKey[int]()


def put_runs_on(report: pytest.TestReport, runs: list[dict[str, Any]]) -> None:
    """As an attribute, which xdist carries to the main process with the report."""
    vars(report)["dataloader_runs"] = runs


def runs_on(report: object) -> list[dict[str, Any]]:
    return getattr(report, "dataloader_runs", [])
