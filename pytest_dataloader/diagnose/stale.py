"""Persistent workers that never see what `before_epoch` changes."""

from __future__ import annotations

from dataclasses import replace

from ..model.result import Finding
from ..model.trace import Trace
from . import evidence as ev
from . import text


def check(real: Trace, reference: Trace, lab: ev.Lab) -> Finding | None:
    """`reference` ran with no workers. It is run again with the changes undone."""
    changed = next((each for each in real.attributes if each.place.worker < 0), None)
    kept = [each.digests for each in real.attributes if each.place.worker >= 0]
    plan = reference.plan
    if not (changed and real.loader.persistent and plan.passes and plan.record):
        return None
    paths = [
        path
        for path, digest in changed.digests.items()
        if any(digests.get(path, digest) != digest for digests in kept)
    ]
    if not paths:
        return None
    undone = replace(plan.experiment, revert=True)
    reverted = lab.run(plan.passes, plan.record, undone, batches=plan.settings.batches)
    before, after = (
        [ev.with_batches(ev.fetches(run, epoch)) for run in (reference, reverted)]
        for epoch in (0, 1)
    )
    noise = ev.differences(*before)
    field = next((field for field in ev.differences(*after) if field not in noise), None)
    if not field:
        return None
    name = paths[0].rpartition(".")[2]
    return text.finding(
        "stale-worker-state",
        real,
        f"with persistent_workers=True, the workers never see {', '.join(paths[:4])} change",
        text.block(*(f"{path}: {changed.shown[path]}" for path in paths[:8])),
        f"The workers keep the copy that they started with, and {field} depends on it.",
        "Fix: Turn persistent_workers off, or keep the value in shared memory:",
        text.code(
            f"self.{name} = torch.zeros((), dtype=torch.int64).share_memory_()  # in __init__",
            f"self.{name}.fill_(value)  # between epochs",
        ),
        culprits=paths,
        _field=field,
    )
