"""Persistent workers that never see what `before_epoch` changes."""

from __future__ import annotations

from dataclasses import replace

from pytest_dataloader.checks import evidence as ev
from pytest_dataloader.checks import text
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.protocol.samples import Shareable

#: With more attributes than this, the code for sharing them is longer than it is worth.
_MOST_SHARED = 4
_READERS = {
    "number": "{}.item()",
    "list": "{}.tolist()  # a copy: to change it, assign a whole list",
    "tuple": "tuple({}.tolist())",
    "array": "{}.numpy()  # an array, which may be changed in place",
    "tensor": "{}",
}


def check(real: Trace, reference: Trace, extra_runs: ev.ExtraRuns) -> Finding | None:
    """`reference` ran with no workers. It is run again with the changes undone."""
    changed = next((each for each in real.attributes if each.place.worker < 0), None)
    kept = [each.digests for each in real.attributes if each.place.worker >= 0]
    plan = reference.plan
    if not (changed and real.loader.persistent and plan.replay.passes and plan.record):
        return None
    paths = [
        path
        for path, digest in changed.digests.items()
        if any(digests.get(path, digest) != digest for digests in kept)
    ]
    if not paths:
        return None
    undone = replace(plan.experiment, revert=True)
    reverted = extra_runs.run(
        plan.replay.passes, plan.record, undone, batches=plan.settings.batches
    )
    before, after = (
        [ev.with_batches(ev.fetches(run, epoch)) for run in (reference, reverted)]
        for epoch in (0, 1)
    )
    noise = ev.differences(*before)
    field = next((field for field in ev.differences(*after) if field not in noise), None)
    if not field:
        return None
    return text.finding(
        "stale-worker-state",
        real,
        f"with persistent_workers=True, the workers never see {', '.join(paths[:4])} change",
        text.block(*(f"{path}: {changed.shown[path]}" for path in paths[:8])),
        f"The workers keep the copy that they started with, and {field} depends on it.",
        *_fix(paths, changed.shareable),
        culprits=paths,
        _field=field,
    )


def _fix(paths: list[str], shareable: dict[str, Shareable]) -> list[str]:
    fix = "Fix: Set persistent_workers=False, so that each epoch's workers get a new copy."
    if any(path not in shareable for path in paths):
        return [f"{fix} Shared memory cannot carry this change: it holds numbers of a fixed shape."]
    if len(paths) > _MOST_SHARED:
        return [fix]
    parts = [f"{fix} Or keep what changes in shared memory, with a first value set in __init__."]
    for name, value in dict.fromkeys((path.rpartition(".")[2], shareable[path]) for path in paths):
        parts += [f"Add this to {value.holder_class}, or to a subclass:", _property(name, value)]
    return parts


def _property(name: str, value: Shareable) -> str:
    """A property leaves the code that reads and sets the attribute as it is."""
    shared = f"self._shared_{name}"
    source = "np.array(value)" if value.form == "array" else "value"
    dtype = ", dtype=torch.float64" if value.floats else ""
    return text.code(
        "@property",
        f"def {name}(self):",
        f"    return {_READERS[value.form].format(shared)}",
        "",
        f"@{name}.setter",
        f"def {name}(self, value):",
        f"    new = torch.as_tensor({source}{dtype})",
        f'    if not hasattr(self, "_shared_{name}"):',
        f"        {shared} = new.clone().share_memory_()",
        f"    old = {shared}",
        '    assert (new.shape, new.dtype) == (old.shape, old.dtype), "it no longer fits"',
        "    old.copy_(new)",
    )
