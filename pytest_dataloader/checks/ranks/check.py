"""The checks across ranks, from the one that needs no extra run to those that need most."""

from __future__ import annotations

import re
from collections.abc import Iterator

from pytest_dataloader.checks.evidence import ExtraRuns
from pytest_dataloader.checks.ranks import draws, shares, shuffle, uneven
from pytest_dataloader.checks.registry import on_extra_runs
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding

#: The labels of loaders that no gradient follows.
_EVALUATES = re.compile(r"val|test|predict|eval|dev", re.IGNORECASE)


def _is_in_every_rank(real: Trace) -> bool:
    has_loader = all(real.current in rank.loaders for rank in real.group)
    # A script's ranks have checks of their own.
    return bool(real.others and real.plan.record and not real.member) and has_loader


def _evaluates(real: Trace) -> bool:
    return bool(_EVALUATES.match(real.loader.label or ""))


def _unless_evaluating(found: Finding | None, real: Trace, caveats: list[str]) -> Finding | None:
    """Healthy code often evaluates all the data on every rank, in a fixed order."""
    if found and _evaluates(real):
        caveats.append(f"in {real.loader.label}, {found.text.splitlines()[0]}")
        return None
    return found


@on_extra_runs(
    15,
    "uneven-ranks",
    "duplicate-samples",
    "missing-samples",
    "frozen-shuffle",
    "duplicate-randomness",
    applies=_is_in_every_rank,
)
def compare_ranks(
    real: Trace, extra_runs: ExtraRuns, caveats: list[str]
) -> Iterator[Finding | None]:
    for rule in (uneven.check, shuffle.check, shares.check, draws.check):
        if found := rule(real, extra_runs, caveats):
            found._between_ranks = True
            found.basis, found.surfaced_as = "compared", "no error"
            # These checks make no run that would show whether the workers matter.
            found.without_workers = found.without_workers or not real.loader.workers or None
        yield _unless_evaluating(found, real, caveats)
