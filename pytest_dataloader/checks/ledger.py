"""What a run read, what tells its samples apart, and the one comparison of two such ledgers.

The checks of workers, ranks, scripts and resuming all count repeats and gaps with `compare`. They
differ only in the reference that they give it, and in how much of a difference they allow.
"""

from __future__ import annotations

import functools
import itertools
import math
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from pytest_dataloader.checks import evidence
from pytest_dataloader.checks.evidence import values
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.protocol.ledger import ID, INDEX, MOST_ROWS, Process, Row, Rows
from pytest_dataloader.protocol.programs import ObjectKey
from pytest_dataloader.protocol.samples import Fingerprints

#: A length may be random, so a reference must be this many times as long to show a loss.
_MUCH_LONGER = 1.5
#: Pure noise correlates by this many standard errors once in 30,000 times.
_BEYOND_CHANCE = 4
#: A text or an array that comes more often than this, on average, may be a mere label.
_MOST_COPIES = 4
#: A finding lists no more ids or indices than this, and counts the rest.
MOST_LISTED = 1000


@dataclass(frozen=True)
class Ledger:
    #: In the order that the loop gets them.
    rows: list[Row]
    #: Nothing more was to come.
    whole: bool

    @classmethod
    def of(cls, trace: Trace, epoch: int = 0) -> Ledger:
        """Of one rank. A stream is whole once each process has read to its end."""
        rows = sorted(rows_of(trace, epoch), key=lambda row: (row.fetch, row.process))
        if trace.loader.is_endless and not epoch:
            # Its workers read on into the next epoch.
            workers, batches = max(1, trace.loader.workers), trace.first_pass.batches
            rows = [row for row in rows if row.fetch * workers + max(0, row.process[1]) < batches]
        ended = {e.place.worker for e in trace.all(Rows) if e.ended and e.place.epoch == epoch}
        return cls(rows, len(ended) == max(1, trace.loader.workers))

    @classmethod
    def of_group(cls, trace: Trace) -> Ledger:
        """Of the first epoch of all ranks. It is whole if each rank's loop came to its end."""
        rows = [each for rank in trace.group for row in cls.of(rank).rows for each in _members(row)]
        longest = max(Counter(row.process for row in rows).values(), default=MOST_ROWS)
        ended = all(rank.first_pass.is_whole for rank in trace.group)
        return cls(rows, ended and longest < MOST_ROWS)

    @functools.cached_property
    def shares(self) -> dict[Process, list[Row]]:
        shares: dict[Process, list[Row]] = {}
        for row in self.rows:
            shares.setdefault(row.process, []).append(row)
        return shares

    @property
    def has_ids(self) -> bool:
        return bool(self.rows) and ID in self.rows[0]

    @property
    def batch_size(self) -> int:
        """The most rows that one fetch gave."""
        return max(Counter((row.process, row.fetch) for row in self.rows).values(), default=0)

    def is_far_shorter(self, *references: Ledger) -> bool:
        shortest = min(len(each.rows) for each in references)
        return self.whole and shortest >= _MUCH_LONGER * len(self.rows) + evidence.FEWEST


def _members(row: Row) -> list[Row]:
    """A row for each record of a group, since ranks may rightly group them in other ways."""
    members = row.index.members if type(row.index) is ObjectKey and row.id is None else ()
    return [replace(row, index=Member(name)) for name in members] or [row]


class Member(str):
    """The index of one record in a group."""


def rows_of(trace: Trace, epoch: int) -> Iterator[Row]:
    """Each process's rows in order, with the full fingerprints where the trace has them."""
    known = {(e.place.worker, e.place.fetch): e.samples for e in evidence.fetches(trace, epoch)}
    for block in trace.all(Rows):
        rows = block.read(trace.rank) if block.place.epoch == epoch else ()
        for fetch, of_fetch in itertools.groupby(rows, key=lambda row: row.fetch):
            fingerprints = iter(known.get((block.place.worker, fetch), ()))
            for row in of_fetch:
                row.fields = next(fingerprints, row.fields)
                yield row


def unbatched(trace: Trace) -> Ledger:
    """The rows within the samples of a stream that makes its own batches, of all ranks.

    It has none unless every sample of the first epoch could be taken apart.
    """
    fetches = [(rank.rank, each) for rank in trace.group for each in evidence.fetches(rank, 0)]
    rows = [
        Row(fields, process=(rank, each.place.worker), fetch=each.place.fetch)
        for rank, each in fetches
        for fields in each.rows
    ]
    samples = Ledger.of_group(trace)
    taken_apart = sum(len(each.samples) for _, each in fetches if each.rows)
    return Ledger(rows if taken_apart == len(samples.rows) else [], samples.whole)


def varying(rows: Sequence[Fingerprints], *names: str) -> list[str]:
    """The fields, and those of `names`, that are not the same in all. An id stands for them all."""
    if rows and ID in rows[0]:
        return [ID]
    columns = dict.fromkeys([*names, *(field for row in rows for field in row)])
    return [column for column in columns if len(set(values(rows, column))) > 1]


@dataclass(frozen=True)
class Identity:
    """What tells samples apart: the user's id, the index, or some of their fields."""

    #: With none, every field counts.
    fields: Sequence[str] = ()
    #: Whether samples that agree in `fields` are the same data. A running number beside pure
    #: noise does not make them so.
    trusted: bool = False
    #: Whether they are data, so that they can be counted, though many samples may share a label.
    countable: bool = False

    @classmethod
    def of(
        cls, first: Sequence[Fingerprints], second: Sequence[Fingerprints], *, whole: bool
    ) -> Identity:
        """Judges by two runs that differ in all that is random. `whole` says that both ended."""
        columns = varying(first)
        if columns == [ID]:
            return BY_ID
        fields = [field for field in columns if is_stable(first, second, field, whole=whole)]
        noisy = [f for f in columns if f not in fields and not _is_clock([*first, *second], f)]
        made = cls(fields, trusted=bool(fields) and not noisy)
        if not fields or not noisy:
            return made
        keys, by_key = made.keys(first), dict(zip(made.keys(second), second, strict=True))
        pairs = [(one, by_key[key]) for key, one in zip(keys, first, strict=True) if key in by_key]
        named = any(first[0][field].kind != "number" for field in fields if field in first[0])
        anchored = named or any(evidence.stays_near(pairs, field) for field in noisy)
        if not evidence.mostly_distinct(keys):
            pairs = list(zip(first, second, strict=False))
        are_records = named and len(by_key) >= max(evidence.ENOUGH, len(keys) / _MOST_COPIES)
        is_data = are_records or not all(_is_running_number(first, field) for field in fields)
        countable = whole and (is_data or any(_follows(pairs, field) for field in noisy))
        return cls(fields, anchored and evidence.mostly_distinct(keys), countable)

    @property
    def expression(self) -> str:
        """What a reproducer can compare."""
        return "sample_id(sample)" if self == BY_ID else next(iter(self.fields), "sample")

    def key(self, row: Fingerprints) -> int:
        if self.fields:
            return hash(tuple(evidence.digest(row, field) for field in self.fields))
        return hash(frozenset((field, each.digest) for field, each in row.items()))

    def keys(self, rows: Iterable[Fingerprints]) -> list[int]:
        return list(map(self.key, rows))

    def tells_apart(self, rows: Sequence[Fingerprints]) -> bool:
        return bool(self.fields) and evidence.mostly_distinct(self.keys(rows))

    def show(self, row: Fingerprints) -> str:
        if self == BY_ID:
            return f"id {row[ID].shown}"
        if self == BY_INDEX and isinstance(row, Row):
            return f"record {row.index}" if type(row.index) is Member else f"dataset[{row.index!r}]"
        return evidence.show(row, self.fields or list(row)) if row else "an empty sample"


BY_ID, BY_INDEX = Identity([ID], trusted=True), Identity([INDEX], trusted=True)
BY_EVERY_FIELD = Identity()


def is_stable(
    first: Sequence[Fingerprints], second: Sequence[Fingerprints], field: str, *, whole: bool
) -> bool:
    """Whether two runs have the same values in this field, in any order."""
    one, other = values(first, field), values(second, field)
    if whole:
        return Counter(one) == Counter(other)
    return one[: len(other)] == other[: len(one)] or evidence.is_reordering(one, other)


def _levels(samples: Iterable[Fingerprints], field: str) -> list[float]:
    levels = (sample[field].level for sample in samples if field in sample)
    return [level for level in levels if level is not None]


def _is_clock(samples: Sequence[Fingerprints], field: str) -> bool:
    times = _levels(samples, field)
    return bool(times) and all(a <= b for a, b in itertools.pairwise(times))


def _is_running_number(samples: Sequence[Fingerprints], field: str) -> bool:
    """It goes up in equal steps, and may begin again."""
    return len({round(b - a, 6) for a, b in itertools.pairwise(_levels(samples, field))}) <= 2


def _follows(pairs: Sequence[tuple[Fingerprints, Fingerprints]], field: str) -> bool:
    """Whether two noisy copies of the samples rise and fall together, as crops of an image do."""
    known = [levels for pair in pairs if len(levels := _levels(pair, field)) == 2]
    try:
        correlation = statistics.correlation([one for one, _ in known], [two for _, two in known])
    except statistics.StatisticsError:
        return False
    return correlation * math.sqrt(len(known)) > _BEYOND_CHANCE


@dataclass(frozen=True)
class Comparison:
    """How often each sample came, and how often the reference holds it."""

    identity: Identity
    have: Counter[int]
    want: Counter[int]
    #: The first row with each key.
    rows: dict[int, Fingerprints]

    @functools.cached_property
    def extra(self) -> Counter[int]:
        """Repeats beyond those of the reference, and so of the data itself."""
        return Counter({key: n for key, n in (self.have - self.want).items() if key in self.want})

    @functools.cached_property
    def lost(self) -> Counter[int]:
        return self.want - self.have

    @functools.cached_property
    def strays(self) -> list[int]:
        """Samples that the reference does not hold."""
        return [key for key in self.have if key not in self.want]

    def examples(self, keys: Iterable[int]) -> dict[int, str]:
        chosen = itertools.islice(keys, evidence.EXAMPLES)
        return {key: self.identity.show(self.rows[key]) for key in chosen}

    def ids(self, keys: Iterable[int]) -> list[str]:
        rows = (self.rows[key] for key in itertools.islice(keys, MOST_LISTED))
        return [row[ID].shown for row in rows if ID in row]


def compare(
    got: Sequence[Fingerprints], reference: Sequence[Fingerprints] | None, identity: Identity
) -> Comparison:
    """With no reference, each sample that came should have come once."""
    keys, wanted = identity.keys(got), identity.keys(reference or ())
    rows = dict(zip(reversed(wanted + keys), reversed([*(reference or ()), *got]), strict=True))
    want = Counter(dict.fromkeys(keys, 1) if reference is None else wanted)
    return Comparison(identity, Counter(keys), want, rows)


def are_equal(got: Sequence[Fingerprints], reference: Sequence[Fingerprints]) -> bool:
    """In every field, and in any order."""
    return Counter(BY_EVERY_FIELD.keys(got)) == Counter(BY_EVERY_FIELD.keys(reference))


def twins(
    ledger: Ledger, identity: Identity, least: int = evidence.ENOUGH
) -> Iterator[tuple[Process, Process, list[Row]]]:
    """Processes that read one sequence, which tells of a repeat even in a run that was cut."""
    keys = {process: identity.keys(rows) for process, rows in ledger.shares.items()}
    for one, other in itertools.combinations(keys, 2):
        common = keys[one][: len(keys[other])]
        if common == keys[other][: len(common)] and len(set(common)) >= least:
            yield one, other, ledger.shares[one][: len(common)]
