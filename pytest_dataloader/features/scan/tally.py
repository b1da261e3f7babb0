"""Counts what the blocks of one or several journals say of one dataset.

The controller makes the result from it. The trainer learns from it which samples are bad.
"""

from __future__ import annotations

import functools
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from pytest_dataloader.features.scan.journal import (
    Coverage,
    Entry,
    Fault,
    Journal,
    JournalBlock,
    Part,
)
from pytest_dataloader.features.scan.odd import Norms, TraitCounts
from pytest_dataloader.features.scan.result import BadSample


@dataclass(frozen=True)
class Found:
    position: int
    sample: BadSample
    #: None for an odd sample.
    fault: Fault | None = None


class Tally:
    """Its size grows with the bad samples, and not with the good ones."""

    def __init__(self, part: Part) -> None:
        self.part = part
        self.coverage = Coverage()
        self.traits = TraitCounts()
        self.failed: list[Found] = []
        #: What the trainers have found out about the files of bad samples.
        self.own_files: set[str] = set()
        self.needed_files: set[str] = set()

    def add(self, block: JournalBlock) -> None:
        self.own_files.update(block.own_files)
        self.needed_files.update(block.needed_files)
        outlines: Counter[int] = Counter()
        for position, entry in new_entries(block, self.coverage):
            if fault := block.faults.get(position):
                sample = self.bad_sample(position, entry, fault.code, fault.cause)
                self.failed.append(Found(position, sample, fault))
            elif entry.outline is not None:
                outlines[entry.outline] += 1
        for outline, samples in outlines.items():
            self.traits.add(block.traits_in(outline), samples)

    def bad(self, entries: Iterable[tuple[JournalBlock, int, Entry]]) -> list[Found]:
        """In the dataset's order. The entries are looked at only if some sample is odd."""
        found, norms = list(self.failed), Norms(self.traits)
        breach = functools.lru_cache(maxsize=256)(norms.breach)
        for block, position, entry in entries if norms.are_ever_broken else ():
            if entry.outline is not None and (cause := breach(block.traits_in(entry.outline))):
                found.append(Found(position, self.bad_sample(position, entry, "odd-sample", cause)))
        return sorted(found, key=lambda each: each.position)

    def bad_sample(self, position: int, entry: Entry, code: str, cause: str) -> BadSample:
        index = position if entry.index is None else entry.index
        # JSON has made a list of a tuple, and a list would be no key.
        index = tuple(index) if type(index) is list else index
        files = entry.files or []
        return BadSample(index, code, cause, files, entry.id, entry.record, self.part.label)

    @property
    def total(self) -> int | None:
        if not self.part.stream:
            return self.part.length
        return self.coverage.end_at if self.coverage.end == "ended" else None

    @property
    def gave_no_sample(self) -> bool:
        return 0 < self.coverage.failed == self.coverage.read


def new_entries(block: JournalBlock, seen: Coverage) -> Iterator[tuple[int, Entry]]:
    """Each with its position. Journals may overlap, as when one is named twice."""
    for positions in seen.add(block):
        for position in positions:
            yield position, block.entries[position - block.start]


def entries_in(journals: Iterable[Journal], part: int) -> Iterator[tuple[JournalBlock, int, Entry]]:
    """The journals are read again, since the good samples are not kept."""
    seen = Coverage()
    for journal in journals:
        for block in journal.from_the_start().new_blocks():
            if block.part == part:
                for position, entry in new_entries(block, seen):
                    yield block, position, entry


def extension_of(file: str) -> str:
    return os.path.splitext(file)[1].lower()


class FileSet:
    """Files as bad samples spelled them, from which another spelling of one takes it out."""

    def __init__(self, files: Iterable[str]) -> None:
        self._files = dict.fromkeys(files)
        self._by_real_path: dict[str, list[str]] = {}
        for file in self._files:
            self._by_real_path.setdefault(os.path.realpath(file), []).append(file)
        self._names = set(map(os.path.basename, [*self._files, *self._by_real_path]))

    def discard(self, files: Iterable[str]) -> None:
        for file in files:
            # Following the links of millions of files would cost a visit to the disk for each.
            if os.path.basename(file) in self._names:
                for spelling in self._by_real_path.pop(os.path.realpath(file), ()):
                    del self._files[spelling]

    def __contains__(self, file: str) -> bool:
        return file in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)
