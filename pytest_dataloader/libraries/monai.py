"""MONAI: a pipeline seeds all of its transforms' generators through one method."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_dataloader import Finding, Trace


def pytest_dataloader_advise(finding: Finding, trace: Trace) -> None:
    # A trainer imports this file too, and has no use for the checks.
    from pytest_dataloader.checks.data.randomness import seed_with

    seed_with(finding, "monai", "{0}.set_random_state(seed)")
