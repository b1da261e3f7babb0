"""Tells which stored data drifts from pass to pass, for `mutation`.

Healthy datasets also change as they are read. A cache is filled once, a count rises, a
buffer has its records replaced, and a list may be shuffled. None of that is drift.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median_low

from pytest_dataloader.checks.evidence import FEWEST
from pytest_dataloader.protocol.samples import Fingerprint
from pytest_dataloader.protocol.stores import Store, StoredField, StoredRecord, Stores


@dataclass(frozen=True)
class Change:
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


def drifting(snapshots: Sequence[Stores], readings: Readings) -> dict[str, list[Change]]:
    """By the stores' expressions. The first snapshot was made before any read."""
    found: dict[str, list[Change]] = {}
    chosen = [snapshots[number].stores for number in (0, 1, readings.alike + 1)]
    for path in chosen[0]:
        states = [each[path] for each in chosen if path in each]
        is_one_store = len(states) == len(chosen) and len({each.identity for each in states}) == 1
        if is_one_store and (changes := _drift_in(states, readings)):
            found[path] = changes
    # The records of a short list are taken for stores too.
    insides = tuple(f"{path}[" for path in found)
    return {path: changes for path, changes in found.items() if not path.startswith(insides)}


def _drift_in(states: Sequence[Store], readings: Readings) -> list[Change]:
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

    def is_of_a_record(change: Change) -> bool:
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


def _changes(old: Store, new: Store) -> Iterator[Change]:
    for key, before, after in _pairs(old, new):
        for field, value in before.fields.items():
            later = after.fields.get(field)
            if later and later.fingerprint.digest != value.fingerprint.digest:
                yield Change(key, field, value, later)
        # Decoding also takes fields away, but it puts others in their place.
        if after.fields.keys() < before.fields.keys():
            gone = [field for field in before.fields if field not in after.fields]
            yield from (Change(key, field, before.fields[field], None) for field in gone)
        # A short list has a field for each item, until it is long enough to be one field.
        elif after.fields.keys() != before.fields.keys():
            for field in sorted(after.fields.keys() - before.fields.keys()):
                yield Change(key, field, None, after.fields[field])


def _is_same_object(old: Store, new: Store, key: str) -> bool:
    identities = {each.records[key].identity for each in (old, new) if key in each.records}
    return len(identities) == 1 and None not in identities


def _without_counts(changes: list[Change], unread: Store, reads: int) -> list[Change]:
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


def _rise(change: Change) -> float:
    match [each.level for each in change.values if each.kind == "number"]:
        case [float(old), float(new)]:
            return new - old
    return 0


def _is_reordering(changes: list[Change]) -> bool:
    before = Counter(change.old.content for change in changes if change.old)
    return before == Counter(change.new.content for change in changes if change.new)
