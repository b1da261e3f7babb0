"""Gathers what a reader learns of consecutive samples into a stretch for the journal."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_dataloader.child.reader.task import Task
from pytest_dataloader.model.origins import origin_of
from pytest_dataloader.model.places import Frame
from pytest_dataloader.objects.exceptions import describe
from pytest_dataloader.protocol.faults import Provenance
from pytest_dataloader.protocol.journal import Entry, Fault, Stretch, Trait

#: A cause is kept for each bad sample, and a message may hold a whole record.
_LONGEST_CAUSE = 300


class StretchMaker:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._told_places: set[str] = set()
        self.begin(0)

    def begin(self, start: int) -> None:
        self._stretch = Stretch(self._task.part, start)
        self._outlines: dict[tuple[Trait, ...], int] = {}

    def add(self, sample: Provenance, traits: tuple[Trait, ...]) -> None:
        self._add_entry(sample, self._outlines.setdefault(traits, len(self._outlines)))

    def add_error(self, sample: Provenance, error: BaseException) -> None:
        info = describe(error)
        cause = " ".join(str(info).split())
        if len(cause) > _LONGEST_CAUSE:
            cause = f"{cause[:_LONGEST_CAUSE]}..."
        self.add_fault(sample, "dataset-error", cause, info.frames)

    def add_fault(self, sample: Provenance, code: str, cause: str, frames: Sequence[Frame]) -> None:
        theirs = [frame for frame in frames if origin_of(frame.file) != "plugin"]
        place = f"{theirs[-1].function}:{theirs[-1].line}" if theirs else ""
        is_new = place not in self._told_places
        self._told_places.add(place)
        fault = Fault(code, cause, list(frames) if is_new else [], place)
        self._stretch.faults[self._stretch.positions.stop] = fault
        self._add_entry(sample, None)

    def _add_entry(self, sample: Provenance, outline: int | None) -> None:
        index = self._task.shown_index(self._stretch.positions.stop)
        entry = Entry(outline, list(sample.files) or None, sample.record, sample.id, index)
        self._stretch.entries.append(entry)

    def take(self, end: str | None) -> Stretch:
        """The next stretch begins where this one stops."""
        stretch = self._stretch
        numbers: dict[Trait, int] = {}
        stretch.outlines = [
            [numbers.setdefault(trait, len(numbers)) for trait in traits]
            for traits in self._outlines
        ]
        stretch.traits, stretch.end = list(numbers), end
        self.begin(stretch.positions.stop)
        return stretch
