"""A scan's journal: lines of JSON, to which the trainer appends and which the controller reads.

The first line says which data is scanned. Each later line is a block of consecutive samples, and
counts only once it is whole. So a journal that is cut at any byte is a shorter journal.
Users keep these files: a key may be added, but none may be renamed or removed.
"""

from __future__ import annotations

import bisect
import codecs
import hashlib
import json
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, fields
from typing import IO, Any, NamedTuple

from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.redaction import redact, redact_data
from pytest_dataloader.protocol.programs import Program

VERSION = 1
#: Every journal begins so.
_OPENING = b'{"pytest-dataloader-journal":'
#: Guessing a password from its digest must be slow.
_DIGEST_ROUNDS = 200_000
#: An editor may leave these before the first line.
_BLANK = codecs.BOM_UTF8 + b" \t\r\n"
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
    #: Digests of what tells it from another dataset of the same kind and length, by expression.
    marks: dict[str, str]


@dataclass(frozen=True)
class Header:
    #: The source, with its arguments and the functions that are run on each sample.
    source: str
    #: This shard's number, and how many there are.
    shard: tuple[int, int]
    parts: tuple[Part, ...]
    #: Of `source` as it was, where secrets have been taken out of that.
    source_digest: str | None = None
    #: In seconds since 1970. The first release wrote none of the keys from here on.
    began: float | None = None
    #: The working folder, to which the samples' files may be relative.
    folder: str = ""
    #: The files that the source read while it was built, or that it names.
    inputs: list[str] = field(default_factory=list)
    #: A digest of each file that the source names or keeps open, since one may list the samples.
    contents: dict[str, str] = field(default_factory=dict)

    def line(self, *, is_kept: bool) -> bytes:
        parts = [vars(part) for part in self.parts]
        return _line({"pytest-dataloader-journal": VERSION, **vars(self), "parts": parts}, is_kept)

    def difference_in_source(self, other: Header) -> str | None:
        both = (self, other)
        names = {each.source for each in both}
        if self.source_digest or other.source_digest:
            names = {each.source_digest or digest_of_source(each.source) for each in both}
        if len(names) == 1:
            return None
        mine, theirs = redact(self.source), redact(other.source)
        if mine == theirs:
            return f"it is of {mine} with another secret"
        return f"it is of {mine}, and not of {theirs}"

    def difference(self, other: Header) -> str | None:
        """Why the two are not of the same data."""
        if difference := self.difference_in_source(other):
            return difference
        if (self.began is None) != (other.began is None):
            return "one is from an earlier release, which told datasets apart in another way"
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

    def difference_in_files(self, other: Header, rewritten: Collection[str]) -> str | None:
        """A file that changed while it was scanned is the dataset's cache or log, and not data."""
        for name, digest in self.contents.items():
            if other.contents.get(name, digest) != digest and name not in rewritten:
                return f"the file {name} differs"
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

    #: A number in the block's `outlines`. None if reading it failed.
    outline: int | None = None
    files: list[str] | None = None
    record: str | None = None
    id: str | None = None
    #: Its index, where that is not its position.
    index: Any = None


@dataclass
class JournalBlock:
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
    #: When it was read, in seconds since 1970.
    at: int | None = None
    #: The files of the header's `contents` that have changed since the scan began.
    rewritten: list[str] = field(default_factory=list)
    #: A line with no entries ends a dataset's reading. It divides the files of the bad samples
    #: into those that no good sample was seen to need, and the others.
    own_files: list[str] = field(default_factory=list)
    needed_files: list[str] = field(default_factory=list)

    @property
    def positions(self) -> range:
        return range(self.start, self.start + len(self.entries))

    def traits_in(self, outline: int) -> tuple[Trait, ...]:
        return tuple(self.traits[number] for number in self.outlines[outline])

    def line(self, *, is_kept: bool) -> bytes:
        data = {key: value for key, value in vars(self).items() if value or key not in _LISTS}
        return _line({**data, "entries": [_trimmed(entry) for entry in self.entries]}, is_kept)


#: Most lines have none of these, and leave them out.
_LISTS = ("rewritten", "own_files", "needed_files")


def digest_of_source(source: str) -> str:
    text = source.encode(errors="backslashreplace")
    return hashlib.pbkdf2_hmac("sha256", text, _OPENING, _DIGEST_ROUNDS, dklen=8).hex()


def _trimmed(entry: Entry) -> list[Any]:
    values = list(entry)
    while values and values[-1] is None:
        values.pop()
    return values


def _line(data: dict[str, Any], is_kept: bool) -> bytes:
    """A temporary journal has no name, so nothing in it is stored."""
    data = redact_data(data) if is_kept else data
    return json.dumps(data, separators=(",", ":")).encode() + b"\n"


class Journal:
    """Reads a journal, also while it grows."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self._file, self.name = file, name
        self.header: Header | None = None
        #: Where the last whole line that was read ends.
        self.offset = 0
        self.rewritten: set[str] = set()

    def from_the_start(self) -> Journal:
        return Journal(self._file, self.name)

    def new_blocks(self) -> Iterator[JournalBlock]:
        os.lseek(self._file.fileno(), self.offset, os.SEEK_SET)
        # Latin-1 has a character for each byte, so the offsets stay right with any line ends.
        with open(self._file.fileno(), encoding="latin-1", newline="", closefd=False) as lines:
            if not self.offset:
                head = lines.read(4096).encode("latin-1").lstrip(_BLANK)
                if not _OPENING.startswith(head.rstrip()[: len(_OPENING)]):
                    raise UsageError(f"{self.name} is not a scan's journal")
                lines.seek(0)
            for text in lines:
                line = text.encode("latin-1").strip(_BLANK)
                try:
                    block = self._parse(json.loads(line)) if line else None
                except UsageError:
                    raise
                except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
                    # A scan is still writing this line, or was killed while it did.
                    is_cut = line.startswith(b"{") and line.count(b"{") > line.count(b"}")
                    if text[-1] not in "\r\n" or (is_cut and not any(map(str.strip, lines))):
                        return
                    raise UsageError(
                        f"{self.name} is damaged in the line at byte {self.offset:,}. Cut it off "
                        "there, and the scan reads the rest again"
                    ) from None
                self.offset += len(text)
                if block:
                    self.rewritten.update(block.rewritten)
                    yield block

    def drop_torn_line(self) -> None:
        """Is called when all whole lines have been read. The next must begin a line of its own."""
        descriptor = self._file.fileno()
        os.ftruncate(descriptor, self.offset)
        os.lseek(descriptor, self.offset - 1, os.SEEK_SET)
        if os.read(descriptor, 1) not in b"\r\n":
            os.write(descriptor, b"\n")

    def _parse(self, data: Any) -> JournalBlock | None:
        if self.header:
            return _block(data, self.header)
        if (version := data["pytest-dataloader-journal"]) > VERSION:
            raise UsageError(f"{self.name} has format {version}; upgrade pytest-dataloader")
        number, shards = data["shard"]
        parts = tuple(Part(*(part[each.name] for each in fields(Part))) for part in data["parts"])
        self.header = Header(
            data["source"],
            (number, shards),
            parts,
            data.get("source_digest"),
            _time(data.get("began")),
            str(data.get("folder", "")),
            list(map(str, data.get("inputs", ()))),
            dict(data.get("contents", {})),
        )
        return None


def _time(value: Any) -> Any:
    if value is not None and not 0 <= value < 2**35:
        raise ValueError("this is no time")
    return value


def _block(data: Any, header: Header) -> JournalBlock:
    if type(data["part"]) is not int or not 0 <= data["part"] < len(header.parts):
        raise ValueError("there is no such part")
    return JournalBlock(
        data["part"],
        int(data["start"]),
        [Entry(*entry) for entry in data["entries"]],
        {int(position): Fault(*fault) for position, fault in data["faults"].items()},
        [(name, aspect, value) for name, aspect, value in data["traits"]],
        data["outlines"],
        data["end"],
        _time(data.get("at")),
        *(list(map(str, data.get(key, ()))) for key in _LISTS),
    )


# Which positions of a dataset a scan has read. The trainer and the controller each keep count.


class Coverage:
    """Neighbouring blocks are joined, so its size does not grow with the dataset's."""

    def __init__(self) -> None:
        #: The start and the stop of each range that was read, in order.
        self._edges: list[int] = []
        self.read = self.failed = 0
        #: How a stream came to its end, and its length up to there.
        self.end: str | None = None
        self.end_at: int | None = None

    def gaps(self, within: range) -> list[range]:
        first = bisect.bisect_right(self._edges, within.start)
        last = bisect.bisect_left(self._edges, within.stop)
        edges = [within.start, *self._edges[first:last], within.stop]
        # After an odd number of edges, a position has been read.
        edges = edges[first % 2 :]
        return [gap for gap in map(range, edges[::2], edges[1::2]) if gap]

    def add(self, block: JournalBlock) -> list[range]:
        """Returns the positions that are new, so that no sample is counted twice."""
        if block.end:
            self.end, self.end_at = block.end, block.positions.stop
        new = self.gaps(block.positions)
        for positions in new:
            self.read += len(positions)
            self.failed += sum(position in positions for position in block.faults)
            for edge in (positions.start, positions.stop):
                self._toggle(edge)
        return new

    def _toggle(self, edge: int) -> None:
        """Where a new range touches an old one, their common edge goes."""
        place = bisect.bisect_left(self._edges, edge)
        if self._edges[place : place + 1] == [edge]:
            del self._edges[place]
        else:
            self._edges.insert(place, edge)


@dataclass(frozen=True)
class ReadAll(Program):
    """A scan: reads each sample that the journal lacks, and appends to the journal."""

    runner = "pytest_dataloader.features.scan.child.scanner:Scanning"

    journal: str
    #: The controller holds it open, so the trainer removes its name.
    is_temporary: bool
    #: What the journal's header calls the source.
    source: str
    workers: int
    shard: tuple[int, int] = (0, 1)
    #: Of each dataset, only the samples before this position are read.
    limit: int | None = None
    #: Tells the source from another, where secrets were taken out of its name.
    source_digest: str | None = None
    #: Whether the source's objects were made before the trainer began.
    is_built: bool = False
    #: The journal has nothing left to read, so it is replaced.
    starts_anew: bool = False
    #: The outputs that have no header, by option. The source must not have read them.
    lists: tuple[tuple[str, str], ...] = ()
    #: Whether to find out which of the bad samples' files the good ones need.
    judges_files: bool = True

    @property
    def own_files(self) -> tuple[str, ...]:
        return (self.journal,)
