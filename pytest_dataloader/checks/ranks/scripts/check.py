"""Compares a script's ranks after a run that ended well.

Healthy code often evaluates all the data on every rank, in a fixed order, and the ranks that share
one model must read the same data. So a pattern is a finding only in a loader that is seen to train,
and sameness between ranks only where each has a replica. Elsewhere it is a caveat.
"""

from __future__ import annotations

from collections.abc import Iterator

from pytest_dataloader.checks.evidence import ExtraRuns
from pytest_dataloader.checks.ranks import draws
from pytest_dataloader.checks.ranks.scripts import shares, shuffle, uneven
from pytest_dataloader.checks.ranks.scripts.loaders import name_of, training_of
from pytest_dataloader.checks.registry import on_extra_runs
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding


def _has_ranks(real: Trace) -> bool:
    return bool(real.member and real.others and real.plan.record)


@on_extra_runs(
    15, "duplicate-samples", "frozen-shuffle", "duplicate-randomness", applies=_has_ranks
)
def compare_ranks_of_script(
    real: Trace, extra_runs: ExtraRuns, caveats: list[str]
) -> Iterator[Finding | None]:
    training = training_of(real)
    if not all(rank.current in rank.loaders for rank in real.group):
        if training:
            caveats.append(f"{name_of(real)} is not in every rank, so ranks were not compared")
        return
    caveats += uneven.caveats(real)
    doubt = None if training else "no optimizer was seen to step on it"
    yield _unless_in_doubt(shuffle.check(real, caveats), doubt, real, caveats)
    if training and not training[0].is_data_parallel:
        doubt = "no DDP or FSDP model was seen to span all ranks"
    yield _unless_in_doubt(shares.check(real, extra_runs, caveats), doubt, real, caveats)
    if not doubt:
        yield draws.check(real, extra_runs, caveats)


def _unless_in_doubt(
    found: Finding | None, doubt: str | None, real: Trace, caveats: list[str]
) -> Finding | None:
    if found and doubt:
        sentence = found.text.splitlines()[0].partition(": ")[2].rpartition(" (")[0]
        caveats.append(f"in {name_of(real)}, {sentence}; that may be meant, since {doubt}")
        return None
    return found
