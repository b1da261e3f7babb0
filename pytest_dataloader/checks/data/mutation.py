"""A dataset that changes its own data as it is read, so that its second epoch is not its first.

Workers that start anew in each epoch hide this, since each gets a fresh copy. So it is looked for
where one copy lives on: with no workers, with persistent ones, or in memory that workers share.
Where they do hide it, the check that compares epochs would blame them, and so that one asks `find`.

One extra run shows whether a sample differs when it is read again with the same random numbers.
Only then does a second one watch the stored records.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median_low
from typing import Any

from pytest_dataloader.checks import evidence, text
from pytest_dataloader.checks.evidence import FEWEST
from pytest_dataloader.checks.registry import ComparingCheck
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Claim, Finding
from pytest_dataloader.protocol.programs import Experiment, Pass, Record, Request
from pytest_dataloader.protocol.samples import (
    Fingerprint,
    Fingerprints,
    Store,
    StoredField,
    StoredRecord,
    Stores,
)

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


def pytest_dataloader_checks() -> list[ComparingCheck]:
    return [
        ComparingCheck("dataset-mutated", reading_changes_data, order=10, applies=_is_read_again)
    ]


@dataclass(frozen=True)
class _Difference:
    """A field of one sample, in two passes that drew the same numbers."""

    index: Any
    field: str
    first: Fingerprints
    again: Fingerprints


def _is_read_again(real: Trace) -> bool:
    if len(real.own_passes) < 2:
        return False
    lives_on = not real.loader.workers or real.loader.persistent or real.loader.is_endless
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
    readings = Readings(alike, is_random, is_stream, _arrays_in(first))
    stores = (
        drifting(watched.all(Stores), readings) if len(watched.all(Stores)) > len(passes) else {}
    )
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


def _is_explained(difference: _Difference, changes: Sequence[FieldChange]) -> bool:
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
    first = evidence.show(difference.first, [difference.field], difference.again)
    again = evidence.show(difference.again, [difference.field], difference.first)
    return text.finding(
        "dataset-mutated",
        real,
        f"reading changes {text.first_few(paths)}, so {subject} differs the second time",
        text.block(f"first read  {first}", f"read again  {again}"),
        "Both reads drew the same random numbers, so the augmentation piles up."
        if is_random
        else None,
        None if _is_read_again(real) else _HIDDEN,
        fixes=[
            text.fix(
                "Indexing gives the stored object, or a view of it, and -= or a method such as "
                "div_() then writes to that. Copy the record before changing it:",
                text.code("record = copy.deepcopy(record)"),
            )
        ],
        indices=[difference.index],
        culprits=paths,
        without_workers=True,
        _field=difference.field,
        _claim=_claim_on_store(paths[0]) if is_random else _SAME_TWICE,
    )


# Tells which stored data drifts from pass to pass.
#
# Healthy datasets also change as they are read. A cache is filled once, a count rises, a
# buffer has its records replaced, and a list may be shuffled. None of that is drift.


@dataclass(frozen=True)
class FieldChange:
    key: str
    field: str
    #: One of them is None if the field has come or gone.
    old: StoredField | None
    new: StoredField | None

    @property
    def values(self) -> list[Fingerprint]:
        return [each.fingerprint for each in (self.old, self.new) if each]


@dataclass(frozen=True)
class Readings:
    """What is known of the passes that lie between the snapshots."""

    #: The pass that drew the same numbers as the first.
    alike: int
    is_random: bool
    is_stream: bool
    #: The digests of the arrays in the first pass's samples.
    returned: frozenset[int]


def drifting(snapshots: Sequence[Stores], readings: Readings) -> dict[str, list[FieldChange]]:
    """By the stores' expressions. The first snapshot was made before any read."""
    found: dict[str, list[FieldChange]] = {}
    chosen = [snapshots[number].stores for number in (0, 1, readings.alike + 1)]
    for path in chosen[0]:
        states = [each[path] for each in chosen if path in each]
        is_one_store = len(states) == len(chosen) and len({each.identity for each in states}) == 1
        if is_one_store and (changes := _drift_in(states, readings)):
            found[path] = changes
    # The records of a short list are taken for stores too.
    insides = tuple(f"{path}[" for path in found)
    return {path: changes for path, changes in found.items() if not path.startswith(insides)}


def _drift_in(states: Sequence[Store], readings: Readings) -> list[FieldChange]:
    unread, once, again = states
    # A stream may shuffle its array, and then only the order of the elements differs.
    if readings.is_stream and once.content is not None and once.content == again.content:
        return []
    is_table = once.is_per_sample and unread.length == once.length == again.length
    taken_out = [each for each in _changes(unread, once) if not each.new]
    changes = [*_changes(once, again), *taken_out]
    changes = _without_counts(changes, unread, readings.alike)
    if readings.is_random and _is_reordering(changes):
        return []
    in_place = {each.key for each in changes if _is_same_object(once, again, each.key)}

    def is_of_a_record(change: FieldChange) -> bool:
        record = once.records[change.key]
        if change.key in in_place:
            return len(in_place) >= FEWEST or (is_table and record.is_read)
        is_returned = any(value.digest in readings.returned for value in change.values)
        if record.identity is None and is_returned:
            return True
        # A stream may put its list in another order, and so replace each record.
        may_be_moved = readings.is_stream and record.identity is not None
        return is_table and record.is_read and not may_be_moved

    return list(filter(is_of_a_record, changes))


def _pairs(old: Store, new: Store) -> Iterator[tuple[str, StoredRecord, StoredRecord]]:
    for key, record in old.records.items():
        if key in new.records:
            yield key, record, new.records[key]


def _changes(old: Store, new: Store) -> Iterator[FieldChange]:
    for key, before, after in _pairs(old, new):
        for field, value in before.fields.items():
            later = after.fields.get(field)
            if later and later.fingerprint.digest != value.fingerprint.digest:
                yield FieldChange(key, field, value, later)
        # Decoding also takes fields away, but it puts others in their place.
        if after.fields.keys() < before.fields.keys():
            gone = [field for field in before.fields if field not in after.fields]
            yield from (FieldChange(key, field, before.fields[field], None) for field in gone)
        # A short list has a field for each item, until it is long enough to be one field.
        elif after.fields.keys() != before.fields.keys():
            for field in sorted(after.fields.keys() - before.fields.keys()):
                yield FieldChange(key, field, None, after.fields[field])


def _is_same_object(old: Store, new: Store, key: str) -> bool:
    identities = {each.records[key].identity for each in (old, new) if key in each.records}
    return len(identities) == 1 and None not in identities


def _without_counts(changes: list[FieldChange], unread: Store, reads: int) -> list[FieldChange]:
    """A count begins at one value in all records, and rises by one with each read."""
    rises: dict[str, list[float]] = {}
    for change in changes:
        rises.setdefault(change.field, []).append(_rise(change))
    # A batch may hold an index twice, so some counts may rise by more.
    counts = [field for field, each in rises.items() if min(each) == median_low(each) == reads]
    counts = [field for field in counts if _begins_alike(unread, field)]
    return [change for change in changes if change.field not in counts]


def _begins_alike(unread: Store, field: str) -> bool:
    fields = (record.fields.get(field) for record in unread.records.values())
    return len({each.fingerprint.digest for each in fields if each}) <= 1


def _rise(change: FieldChange) -> float:
    match [each.level for each in change.values if each.kind == "number"]:
        case [float(old), float(new)]:
            return new - old
    return 0


def _is_reordering(changes: list[FieldChange]) -> bool:
    before = Counter(change.old.content for change in changes if change.old)
    return before == Counter(change.new.content for change in changes if change.new)
