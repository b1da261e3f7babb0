"""A scan's journal: lines of JSON, to which the trainer appends and which the controller reads.

The first line says which data is scanned. Each later line is a stretch of consecutive samples, and
counts only once its newline is there. So a journal that is cut at any byte is a shorter journal.
Users keep these files: a key may be added, but none may be renamed or removed.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

from pytest_dataloader.model.errors import UsageError

VERSION = 1
#: Every journal begins so.
_OPENING = b'{"pytest-dataloader-journal":'
#: Something that holds for a sample: a field, an aspect of it, and that aspect's value.
Trait = tuple[str, str, str]


@dataclass(frozen=True)
class Part:
    """One dataset of the source."""

    #: Its loader's name, where the source gives several.
    label: str | None
    kind: str
    #: A stream's length is only its own claim, if it makes one.
    length: int | None
    stream: bool
    #: Digests of what tells it from another dataset of the same kind and length, by attribute.
    marks: dict[str, str]


@dataclass(frozen=True)
class Header:
    #: The source, with its arguments and the functions that are run on each sample.
    source: str
    #: This shard's number, and how many there are.
    shard: tuple[int, int]
    parts: tuple[Part, ...]

    def line(self) -> bytes:
        parts = [vars(part) for part in self.parts]
        return _line({"pytest-dataloader-journal": VERSION, **vars(self), "parts": parts})

    def difference(self, other: Header) -> str | None:
        """Why the two are not of the same data."""
        if self.source != other.source:
            return f"it is of {self.source}, and not of {other.source}"
        if len(self.parts) != len(other.parts):
            return f"it has {len(self.parts)} datasets, and not {len(other.parts)}"
        for mine, theirs in zip(self.parts, other.parts, strict=True):
            if (mine.kind, mine.length) != (theirs.kind, theirs.length):
                return (
                    f"it is of a {mine.kind} of length {mine.length}, and not of a {theirs.kind} "
                    f"of length {theirs.length}"
                )
            for name, mark in mine.marks.items():
                if theirs.marks.get(name, mark) != mark:
                    return f"{name} differs"
        return None

    def share_of(self, part: Part) -> range | None:
        """The positions that this shard reads. None is a whole stream, which cannot be divided."""
        number, shards = self.shard
        if part.stream:
            return range(0) if number else None
        assert part.length is not None
        return range(part.length * number // shards, part.length * (number + 1) // shards)


class Fault(NamedTuple):
    code: str
    cause: str
    #: Each frame's file, line and function. A reader gives them once for each place.
    frames: list[Any]
    place: str


class Entry(NamedTuple):
    """One sample. In the file, what is None at its end is left out."""

    #: A number in the stretch's `outlines`. None if reading it failed.
    outline: int | None = None
    files: list[str] | None = None
    record: str | None = None
    id: str | None = None
    #: Its index, where that is not its position.
    index: Any = None


@dataclass
class Stretch:
    part: int
    start: int
    entries: list[Entry] = field(default_factory=list)
    #: By position.
    faults: dict[int, Fault] = field(default_factory=dict)
    traits: list[Trait] = field(default_factory=list)
    #: Each is a list of numbers in `traits`.
    outlines: list[list[int]] = field(default_factory=list)
    #: After it a stream has "ended", or has "stopped" because it cannot go on.
    end: str | None = None

    @property
    def positions(self) -> range:
        return range(self.start, self.start + len(self.entries))

    def traits_in(self, outline: int) -> tuple[Trait, ...]:
        return tuple(self.traits[number] for number in self.outlines[outline])

    def line(self) -> bytes:
        return _line({**vars(self), "entries": [_trimmed(entry) for entry in self.entries]})


def _trimmed(entry: Entry) -> list[Any]:
    values = list(entry)
    while values and values[-1] is None:
        values.pop()
    return values


def _line(data: dict[str, Any]) -> bytes:
    return json.dumps(data, separators=(",", ":")).encode() + b"\n"


class Journal:
    """Reads a journal, also while it grows."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self._file, self.name = file, name
        self.header: Header | None = None
        #: Where the last whole line that was read ends.
        self.offset = 0

    def from_the_start(self) -> Journal:
        return Journal(self._file, self.name)

    def new_stretches(self) -> Iterator[Stretch]:
        self._file.seek(self.offset)
        if not self.offset:
            if not _OPENING.startswith(self._file.read(len(_OPENING))):
                raise UsageError(f"{self.name} is not a scan's journal")
            self._file.seek(0)
        for line in self._file:
            if not line.endswith(b"\n"):
                return
            try:
                stretch = self._parse(json.loads(line))
            except UsageError:
                raise
            except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
                raise UsageError(
                    f"{self.name} is damaged in the line at byte {self.offset:,}. Cut it off "
                    "there, and the scan reads the rest again"
                ) from None
            self.offset += len(line)
            if stretch:
                yield stretch

    def _parse(self, data: Any) -> Stretch | None:
        if self.header:
            return _stretch(data, self.header)
        if (version := data["pytest-dataloader-journal"]) > VERSION:
            raise UsageError(f"{self.name} has format {version}; upgrade pytest-dataloader")
        number, shards = data["shard"]
        parts = tuple(Part(**part) for part in data["parts"])
        self.header = Header(data["source"], (number, shards), parts)
        return None


def _stretch(data: Any, header: Header) -> Stretch:
    if not 0 <= data["part"] < len(header.parts):
        raise ValueError("there is no such part")
    return Stretch(
        data["part"],
        int(data["start"]),
        [Entry(*entry) for entry in data["entries"]],
        {int(position): Fault(*fault) for position, fault in data["faults"].items()},
        [(name, aspect, value) for name, aspect, value in data["traits"]],
        data["outlines"],
        data["end"],
    )
