"""Workers that miss what changes for an epoch, since they are persistent or have already begun.

The checks for map-style datasets and for streams both call `check`. A change that the workers
missed is a fault only if some field of the samples depends on it.
"""

from __future__ import annotations

from dataclasses import replace

from pytest_dataloader.checks import evidence, text
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.protocol.samples import Attributes, Shareable

#: The evidence has room for more attributes than the first line has.
_MOST_SHOWN = 8
#: With more attributes than this, the code for sharing them is longer than it is worth.
_MOST_SHARED = 4
#: How a value of each form is read back from the shared tensor.
_READERS = {
    "number": "{}.item()",
    "list": "{}.tolist()  # a copy: to change it, assign a whole list",
    "tuple": "tuple({}.tolist())",
    "array": "{}.numpy()  # an array, which may be changed in place",
    "tensor": "{}",
}


def check(real: Trace, reference: Trace, extra_runs: evidence.ExtraRuns) -> Finding | None:
    """`reference` ran with no workers. It is run again with the changes undone, or made."""
    changed = next((each for each in real.all(Attributes) if each.place.worker < 0), None)
    plan = reference.plan
    if not (changed and plan.replay.passes and plan.record):
        return None
    if not (paths := _missed_by_workers(real, changed)):
        return None
    # A replay calls the test's callback, but neither the sampler nor a script's loop.
    values = {path: value for path, value in changed.values.items() if path in paths}
    experiment = replace(plan.experiment, revert=not values, assign=values)
    other = extra_runs.run(
        plan.replay.passes, plan.record, experiment, batches=plan.settings.batches
    )
    if not (field := _dependent_field(reference, other)):
        return None
    names = text.first_few(paths)
    headline = f"with persistent_workers=True, the workers never see {names} change"
    fix = "Set persistent_workers=False, so that each epoch's workers get a new copy."
    proposals = {fix: {"persistent_workers": False}} if real.loader.persistent else {}
    if not real.loader.persistent:
        headline = f"the workers start before {names} changes, so they are an epoch behind"
        fix = "Make the change before the epoch's `for` loop. A sampler's __iter__ runs too late."
    return text.finding(
        "stale-worker-state",
        real,
        headline,
        text.block(*(f"{path}: {changed.shown[path]}" for path in paths[:_MOST_SHOWN])),
        f"The workers keep the copy that they started with, and {field} depends on it.",
        fixes=_fix_for_attributes(fix, paths, changed.shareable),
        culprits=paths,
        _field=field,
        _proposals=proposals,
    )


def _missed_by_workers(real: Trace, changed: Attributes) -> list[str]:
    in_workers = [each.digests for each in real.all(Attributes) if each.place.worker >= 0]
    if changed.were:
        return [
            path
            for path, old in changed.were.items()
            if any(each.get(path) == old for each in in_workers)
        ]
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


def _fix_for_attributes(fix: str, paths: list[str], shareable: dict[str, Shareable]) -> list[str]:
    if any(path not in shareable for path in paths):
        return [fix]
    if len(paths) > _MOST_SHARED:
        return [fix]
    parts = ["Keep what changes in shared memory, with a first value set in __init__."]
    for name, value in dict.fromkeys((path.rpartition(".")[2], shareable[path]) for path in paths):
        parts += [f"Add this to {value.holder_class}, or to a subclass:", _property(name, value)]
    return [fix, text.fix(*parts)]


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
