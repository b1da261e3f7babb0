"""Albumentations: a pipeline and its transforms share a pair of generators."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_dataloader import Finding, Trace


def pytest_dataloader_advise(finding: Finding, trace: Trace) -> None:
    # A trainer imports this file too, and has no use for the checks.
    from pytest_dataloader.checks.data.randomness import seed_with

    # Its set_random_seed gives every transform the same seed, so they would fire together.
    line = "{0}.set_random_state(np.random.default_rng(seed), random.Random(seed))"
    seed_with(finding, "albumentations", line)
