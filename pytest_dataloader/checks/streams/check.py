"""The check for streams, which tries its rules from the likeliest fault on."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_dataloader.checks import stale
from pytest_dataloader.checks.evidence import ExtraRuns
from pytest_dataloader.checks.registry import on_extra_runs
from pytest_dataloader.checks.streams import draws, ids, shares
from pytest_dataloader.checks.streams.runs import Runs
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding


def _has_streaming_workers(real: Trace) -> bool:
    return bool(real.plan.record and real.loader.workers) and real.loader.stream


@on_extra_runs(
    30,
    "stale-worker-state",
    "duplicate-samples",
    "missing-samples",
    "duplicate-randomness",
    "frozen-randomness",
    "data-mismatch",
    applies=_has_streaming_workers,
)
def compare_stream(
    real: Trace, extra_runs: ExtraRuns, caveats: list[str]
) -> Iterator[Finding | None]:
    runs = Runs(real, extra_runs)
    yield stale.check(real, runs.reference, extra_runs)
    # A rank's share may rightly change with its workers, so in a group all shares are counted.
    if not real.others:
        yield ids.repeats_and_gaps(runs) if real.ids else shares.repeats_and_gaps(runs)
    yield draws.between_workers(runs)
    yield shares.identical_workers(runs)
    yield draws.between_epochs(runs)
    caveats += runs.caveats
