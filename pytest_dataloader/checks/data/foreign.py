"""The check for a loader that is not torch's: its batches, against those with no workers."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_dataloader.checks import evidence
from pytest_dataloader.checks.data import streams
from pytest_dataloader.checks.data.stream_runs import StreamRuns
from pytest_dataloader.checks.registry import ComparingCheck
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding

_SPLIT_ONCE = (
    "Have each record read by exactly one worker. Look for a split that the dataset makes and the "
    "loader makes again, or that neither makes."
)


def pytest_dataloader_checks() -> list[ComparingCheck]:
    codes = ("duplicate-samples", "missing-samples", "data-mismatch")
    return [ComparingCheck(codes, compare_batches, order=31, applies=_is_foreign)]


def _is_foreign(real: Trace) -> bool:
    return real.loader.foreign is not None and not real.plan.unsought and not real.others


def compare_batches(
    real: Trace, extra_runs: evidence.ExtraRuns, caveats: list[str]
) -> Iterator[Finding | None]:
    info = real.loader
    assert info.foreign
    if not info.foreign.can_set_workers:
        caveats.append(
            f"{info.name} cannot be run with no workers, so its samples were not compared; a "
            "pytest_dataloader_adapt hook can tell how"
        )
        return
    if not (real.plan.record and info.any_workers):
        return
    runs = StreamRuns(real, extra_runs)
    found = streams.repeats_and_gaps(runs)
    if found and found.code != "data-mismatch":
        found.fixes, found.culprits = [_SPLIT_ONCE], []
    yield found
    caveats += runs.caveats
    if not runs.caveats and info.start and _is_random(runs):
        caveats.append(f"the random draws of {info.name}'s workers were not compared")


def _is_random(runs: StreamRuns) -> bool:
    return bool(evidence.moved(runs.reference)) and not streams.are_alike(runs)
