"""Counts what the stretches of one or several journals say of one dataset."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from pytest_dataloader.model.scan import BadSample
from pytest_dataloader.protocol.coverage import Coverage
from pytest_dataloader.protocol.journal import Entry, Fault, Part, Stretch
from pytest_dataloader.scanning.odd import TraitCounts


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

    def add(self, stretch: Stretch) -> None:
        outlines: Counter[int] = Counter()
        for position, entry in new_entries(stretch, self.coverage):
            if fault := stretch.faults.get(position):
                sample = self.bad_sample(position, entry, fault.code, fault.cause)
                self.failed.append(Found(position, sample, fault))
            elif entry.outline is not None:
                outlines[entry.outline] += 1
        for outline, samples in outlines.items():
            self.traits.add(stretch.traits_in(outline), samples)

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


def new_entries(stretch: Stretch, seen: Coverage) -> Iterator[tuple[int, Entry]]:
    """Each with its position. Journals may overlap, as when one is named twice."""
    for positions in seen.add(stretch):
        for position in positions:
            yield position, stretch.entries[position - stretch.start]
