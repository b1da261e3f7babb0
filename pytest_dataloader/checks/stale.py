"""Persistent workers that never see what `before_epoch` changes.

The checks for map-style datasets and for streams both call `check`. A change that the workers
missed is a fault only if some field of the samples depends on it.
"""

from __future__ import annotations

from dataclasses import replace

from pytest_dataloader.checks import evidence, text
from pytest_dataloader.checks.fixes import stale as fixes
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.protocol.samples import Attributes

#: The evidence has room for more attributes than the first line has.
_MOST_SHOWN = 8


def check(real: Trace, reference: Trace, extra_runs: evidence.ExtraRuns) -> Finding | None:
    """`reference` ran with no workers. It is run again with the changes undone."""
    changed = next((each for each in real.attributes if each.place.worker < 0), None)
    plan = reference.plan
    if not (changed and real.loader.persistent and plan.replay.passes and plan.record):
        return None
    if not (paths := _missed_by_workers(real, changed)):
        return None
    undone = replace(plan.experiment, revert=True)
    reverted = extra_runs.run(
        plan.replay.passes, plan.record, undone, batches=plan.settings.batches
    )
    if not (field := _dependent_field(reference, reverted)):
        return None
    return text.finding(
        "stale-worker-state",
        real,
        f"with persistent_workers=True, the workers never see {text.first_few(paths)} change",
        text.block(*(f"{path}: {changed.shown[path]}" for path in paths[:_MOST_SHOWN])),
        f"The workers keep the copy that they started with, and {field} depends on it.",
        *fixes.for_attributes(paths, changed.shareable),
        culprits=paths,
        _field=field,
    )


def _missed_by_workers(real: Trace, changed: Attributes) -> list[str]:
    in_workers = [each.digests for each in real.attributes if each.place.worker >= 0]
    return [
        path
        for path, digest in changed.digests.items()
        if any(digests.get(path, digest) != digest for digests in in_workers)
    ]


def _dependent_field(reference: Trace, reverted: Trace) -> str | None:
    # Nothing is undone in the first epoch, so a field that differs there is noise.
    noise = evidence.differences_in_epoch(reference, reverted, 0)
    differing = evidence.differences_in_epoch(reference, reverted, 1)
    return next((field for field in differing if field not in noise), None)
