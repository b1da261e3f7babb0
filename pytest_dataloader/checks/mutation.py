"""A dataset that changes its own data as it is read, so that its second epoch is not its first.

Workers that start anew in each epoch hide this, since each gets a fresh copy. So it is looked for
where one copy lives on: with no workers, with persistent ones, or in memory that workers share.
Where they do hide it, the check that compares epochs would blame them, and so that one asks `find`.

One extra run shows whether a sample differs when it is read again with the same random numbers.
Only then does a second one watch the stored records, of which `drift` is the judge.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pytest_dataloader.checks import drift, evidence, text
from pytest_dataloader.checks.registry import on_extra_runs
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Claim, Finding
from pytest_dataloader.protocol.programs import Experiment, Pass, Record, Request
from pytest_dataloader.protocol.samples import Fingerprints

_SAMPLES = 64
_RECORD = Record(indexed=_SAMPLES, streamed=_SAMPLES)
_HIDDEN = (
    "This cell's workers hide it, since each epoch gives them a fresh copy. It shows with no "
    "workers, with persistent ones, and when one worker reads a record twice."
)
_SAME_TWICE = Claim(
    lines=("first, second = (sorted(sum(epoch, [])) for epoch in load(args.workers)[:2])",),
    condition="first == second",
    message="reading changes the data",
)
#: The first reading is left out, since it may fill a cache.
_STATES = """\
def count_states(dataset):
    states = set()
    for _ in range(3):
        for index in range(min(len(dataset), 64)):
            dataset[index]
        states.add(pickle.dumps({store}))
    return len(states)"""


@dataclass(frozen=True)
class _Difference:
    """A field of one sample, in two passes that drew the same numbers."""

    index: Any
    field: str
    first: Fingerprints
    again: Fingerprints


def _is_read_again(real: Trace) -> bool:
    if real.plan.settings.epochs == 1:
        return False
    lives_on = not real.loader.workers or real.loader.persistent
    return lives_on or (not real.loader.stream and _drifts(real))


def _drifts(real: Trace) -> bool:
    """Whether a sample differs between two epochs though nothing was drawn.

    New workers see their forerunners' writes to a shared tensor, and spawn shares every tensor.
    """
    first, second = (evidence.by_index(real, epoch) for epoch in (0, 1))
    differs = any(second.get(index, sample) != sample for index, sample in first.items())
    return differs and not evidence.moved(real)


def _first_requests(real: Trace) -> tuple[Request, ...]:
    """The run's first batches, up to one that repeats an index."""
    own = [batch for batch in real.batches if batch.place.loader == real.current]
    requests: list[Request] = []
    seen: set[str] = set()
    for batch in sorted(own, key=lambda each: each.place):
        indices = set(map(repr, batch.indices))
        if batch.request is None or seen & indices or len(seen) >= _SAMPLES:
            break
        requests.append(batch.request)
        seen |= indices
    return tuple(requests)


@on_extra_runs(10, "dataset-mutated", applies=_is_read_again)
def reading_changes_data(
    real: Trace, extra_runs: evidence.ExtraRuns, caveats: list[str]
) -> Iterator[Finding | None]:
    yield find(real, extra_runs)


def find(real: Trace, extra_runs: evidence.ExtraRuns) -> Finding | None:
    is_stream, order = real.loader.stream, _first_requests(real)
    if not (order or is_stream):
        return None
    # All passes are of one epoch, so that only the reading itself lies between them.
    once = Pass(epoch=0, order=None if is_stream else order, seed=real.plan.settings.seed)
    # A patch that is blanked at random must fall on another place before it shows.
    passes = [once, replace(once, seed=real.plan.settings.seed + evidence.OTHER_SEED), once]
    batches = _batches_of_stream(real) if is_stream else None
    experiment = Experiment(real.loader.generators, rewind=True)
    plain = extra_runs.run(passes, _RECORD, experiment, batches=batches)
    is_random = bool(evidence.moved(plain))
    # Where nothing is drawn the second pass is taken, since the third would undo a flip.
    alike = 2 if is_random else 1
    first, again = (evidence.samples_of(plain, number) for number in (0, alike))
    differing = evidence.differences(first, again)
    if not differing or (is_random and is_stream):
        return None
    indices = [index for fetch in evidence.fetches(plain, 0) for index in fetch.indices]
    if is_stream:
        indices = list(range(len(first)))
    experiment = replace(experiment, watch_stores=tuple(indices))
    watched = extra_runs.run(passes, _RECORD, experiment, batches=batches)
    # A field that also differs between two runs is the time, or noise that no seed controls.
    noise = evidence.differences(first, evidence.samples_of(watched, 0))
    readings = drift.Readings(alike, is_random, is_stream, _arrays_in(first))
    stores = drift.drifting(watched.stores, readings) if len(watched.stores) > len(passes) else {}
    if is_random:
        # A reproducer cannot compare random samples, and so must be able to reach the store.
        stores = {path: each for path, each in stores.items() if path.startswith("dataset.")}
    for field, (at, *_) in differing.items():
        difference = _Difference(indices[at], field, first[at], again[at])
        changes = [change for each in stores.values() for change in each]
        if field not in noise and _is_explained(difference, changes):
            return _finding(real, list(stores), difference, is_random)
    return None


def _batches_of_stream(real: Trace) -> int:
    size = max((batch.samples for batch in real.batches), default=1)
    batches = max(_SAMPLES // max(size, 1), 1)
    return min(batches, real.plan.settings.batches or batches)


def _arrays_in(samples: Sequence[Fingerprints]) -> frozenset[int]:
    fields = (field for sample in samples for field in sample.values())
    return frozenset(field.digest for field in fields if field.kind == "array")


def _is_explained(difference: _Difference, changes: Sequence[drift.Change]) -> bool:
    """A lone number may be a count of reads, unless it is one of the numbers that drift."""
    values = [value for change in changes for value in change.values]
    read = [
        each[difference.field]
        for each in (difference.first, difference.again)
        if difference.field in each
    ]
    if any(each.kind != "number" for each in [*read, *values]):
        return bool(values)
    return any(each.level == value.level for each in read for value in values)


def _claim_on_store(path: str) -> Claim:
    return Claim(
        lines=(),
        condition="load(args.workers)[0] == 1",
        message="reading changes the data",
        measure="count_states(loader.dataset)",
        helpers=(_STATES.replace("{store}", path),),
        imports=("import pickle",),
    )


def _finding(real: Trace, paths: list[str], difference: _Difference, is_random: bool) -> Finding:
    subject = text.subject(real, [difference.index])
    first, again = (
        evidence.show(sample, [difference.field]) for sample in (difference.first, difference.again)
    )
    return text.finding(
        "dataset-mutated",
        real,
        f"reading changes {text.first_few(paths)}, so {subject} differs the second time",
        text.block(f"first read  {first}", f"read again  {again}"),
        "Both reads drew the same random numbers, so the augmentation piles up."
        if is_random
        else None,
        None if _is_read_again(real) else _HIDDEN,
        "Fix: Indexing gives the stored object, or a view of it, and -= or a method such as "
        "div_() then writes to that. Copy the record before changing it:",
        text.code("record = copy.deepcopy(record)"),
        indices=[difference.index],
        culprits=paths,
        without_workers=True,
        _field=difference.field,
        _claim=_claim_on_store(paths[0]) if is_random else _SAME_TWICE,
    )
