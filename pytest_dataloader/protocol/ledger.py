"""The ledger's rows: each process that loads writes one for every sample that it reads.

A row has a digest of eight bytes for each field, so that a whole epoch fits in memory. The first
samples of a pass also have full fingerprints, in `Samples`. `checks/ledger.py` compares rows.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterator, MutableSequence, Sequence
from dataclasses import dataclass, field
from typing import Any

from pytest_dataloader.model.places import Place
from pytest_dataloader.protocol.samples import Fingerprint, Fingerprints

#: A process writes no more rows than this in one pass.
MOST_ROWS = 250_000
#: The two names that a sample may have besides its fields: the user's `sample_id`, and its index.
ID, INDEX = "id", "index"
#: Stands in a row for a field that its sample lacks.
_ABSENT = 1
#: A process that loads, by its rank and its worker.
Process = tuple[int, int]


@dataclass
class Rows:
    """Consecutive rows of one process's pass. It sends those of each fetch, and they are joined."""

    #: Of the first fetch.
    place: Place
    #: Each field's kind, in the order of a row.
    kinds: dict[str, str]
    digests: MutableSequence[int]
    #: The number of the fetch that read each sample.
    fetches: MutableSequence[int]
    #: Each has an item for every row, or none. A stream has no indices.
    indices: list[Any] = field(default_factory=list)
    ids: list[str] = field(default_factory=list)
    #: The stream has no more, and each of its samples has a row.
    ended: bool = False

    @classmethod
    def of(cls, place: Place, samples: Sequence[Fingerprints]) -> Rows:
        kinds = {name: each.kind for sample in samples for name, each in sample.items()}
        digests = (
            sample[name].digest if name in sample else _ABSENT
            for sample in samples
            for name in kinds
        )
        return cls(place, kinds, array("Q", digests), array("I", [place.fetch] * len(samples)))

    @property
    def writer(self) -> tuple[int, int, int]:
        return self.place.loader, self.place.epoch, self.place.worker

    @property
    def _columns(self) -> tuple[object, ...]:
        return *self.kinds.items(), bool(self.indices), bool(self.ids)

    def join(self, later: Rows) -> bool:
        """Takes in the same writer's next rows, unless they have other columns."""
        if self._columns != later._columns:
            return False
        self.digests += later.digests
        self.fetches += later.fetches
        self.indices += later.indices
        self.ids += later.ids
        self.ended = later.ended
        return True

    def read(self, rank: int) -> Iterator[Row]:
        columns = {name: column for column, name in enumerate(self.kinds)}
        process = rank, self.place.worker
        for number, fetch in enumerate(self.fetches):
            index = self.indices[number] if self.indices else None
            name = self.ids[number] if self.ids else None
            yield Row(_Digests(self, columns, number), index, name, process, fetch)


class _Digests(Fingerprints):
    """Reads as a sample's fingerprints, with only the digest and the kind of each."""

    __slots__ = ("_columns", "_number", "_rows")

    def __init__(self, rows: Rows, columns: dict[str, int], number: int) -> None:
        self._rows, self._columns, self._number = rows, columns, number

    def _digest(self, name: str) -> int:
        return self._rows.digests[self._number * len(self._columns) + self._columns[name]]

    def __contains__(self, name: object) -> bool:
        return name in self._columns and self._digest(str(name)) != _ABSENT

    def __getitem__(self, name: str) -> Fingerprint:
        if (digest := self._digest(name)) == _ABSENT:
            raise KeyError(name)
        return Fingerprint(digest, self._rows.kinds[name], f"<checksum {digest:x}>")

    def __iter__(self) -> Iterator[str]:
        return filter(self.__contains__, self._columns)

    def __len__(self) -> int:
        return sum(1 for _ in self)


@dataclass(eq=False, slots=True)
class Row(Fingerprints):
    """One sample. It iterates over its fields, and can be asked for `ID` and `INDEX` as well."""

    fields: Fingerprints
    index: Any = None
    id: str | None = None
    process: Process = (0, -1)
    fetch: int = 0

    def name(self, column: object) -> Any:
        """Its id or its index, or None."""
        return self.id if column == ID else self.index if column == INDEX else None

    def __contains__(self, column: object) -> bool:
        return column in self.fields or self.name(column) is not None

    def __getitem__(self, column: str) -> Fingerprint:
        if (name := self.name(column)) is None:
            return self.fields[column]
        return Fingerprint(hash(repr(name)), "text", str(name))

    def __iter__(self) -> Iterator[str]:
        return iter(self.fields)

    def __len__(self) -> int:
        return len(self.fields)
