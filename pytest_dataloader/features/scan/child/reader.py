"""A reader's life: it becomes a worker as torch's are, and reads each block that it is sent.

It notes the position in its slot before each read. If it then dies or hangs, the trainer blames
that sample and starts another reader.
"""

from __future__ import annotations

import collections
import faulthandler
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch

from pytest_dataloader.child.taps import provenance
from pytest_dataloader.child.taps.hidden_errors import HiddenErrors, is_none
from pytest_dataloader.child.taps.sample_hooks import SampleHooks
from pytest_dataloader.compat import torch_internals
from pytest_dataloader.features.scan.child import tripwires
from pytest_dataloader.features.scan.journal import Entry, Fault, JournalBlock, Trait
from pytest_dataloader.features.scan.traits import traits_of
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.origins import origin_of
from pytest_dataloader.model.places import ErrorInfo, Frame
from pytest_dataloader.objects import generators, handlers, records
from pytest_dataloader.objects.exceptions import describe
from pytest_dataloader.objects.records import read_sample
from pytest_dataloader.protocol.channel import Channel, Slot
from pytest_dataloader.protocol.faults import Hidden, Instead, Provenance
from pytest_dataloader.protocol.progress import Phase
from pytest_dataloader.protocol.signals import DUMP_STACK, answer_with_stack
from pytest_dataloader.system import descriptors
from pytest_dataloader.system.interpreter import make_importable
from pytest_dataloader.system.streams import flush_streams

#: Slow samples are sent this often, so that the progress shows and a kill loses little.
_SEND_SECONDS = 0.5
#: A stream that raises this many times in a row is stuck at one item.
_MOST_FAILURES_IN_A_ROW = 1000
#: A cause is kept for each bad sample, and a message may hold a whole record.
_LONGEST_CAUSE = 300


def main(_importable: None, task: Task, number: int, to_trainer: Connection) -> None:
    """Sends blocks, or one text that says why it cannot read."""
    channel = Channel(task.folder)
    slot = channel.slot(number)
    stack = os.open(channel.own_path(f"stack-{number}"), os.O_CREAT | os.O_WRONLY | os.O_TRUNC)
    faulthandler.enable(stack)
    answer_with_stack(DUMP_STACK, stack)
    try:
        slot.enter(Phase.INIT)
        _become_worker(task, number)
        reader = (_StreamReader if task.is_stream else _Reader)(task, slot, to_trainer)
        while block := to_trainer.recv():
            reader.read(block)
    except UsageError as error:
        to_trainer.send(str(error))


def _become_worker(task: Task, number: int) -> None:
    # Readers that share a file's position would spoil each other's sound samples.
    descriptors.part_offsets()
    torch.set_num_threads(1)
    seed = task.seed + number
    generators.seed_globals(seed)
    if not task.workers:
        return
    torch_internals.pretend_to_be_worker(
        id=number, num_workers=task.workers, seed=seed, dataset=task.dataset
    )
    try:
        if task.worker_init_fn:
            task.worker_init_fn(number)
    except Exception as error:
        raise UsageError(f"worker_init_fn raised {describe(error)}") from None


class _Ended(Exception):
    """The stream has no more."""


class _Lost(Exception):
    """The read hid an error, and gave something else or nothing in the record's place."""

    def __init__(self, hidden: Hidden) -> None:
        self.hidden = hidden


class _Reader:
    def __init__(self, task: Task, slot: Slot, to_trainer: Connection) -> None:
        self._task, self._slot, self._to_trainer = task, slot, to_trainer
        self._origin = provenance.ProvenanceTap(slot, task.dataset, task.folder)
        self._maker = BlockMaker(task)
        self._failures_in_a_row = 0
        self._heard: list[Hidden] = []
        self._hidden_errors = HiddenErrors(slot, self._heard.append, is_scan=True)
        self._has_wires = task.may_hide_errors and tripwires.install(
            handlers.files_of({"dataset": task.dataset}), self._hidden_errors.on_error
        )
        task.hooks.load()

    def read(self, block: range) -> None:
        self._maker.begin(block.start)
        send_at = time.monotonic() + _SEND_SECONDS
        for position in block:
            if end := self._read_one(position):
                self._send(end)
                return
            if position == block[-1] or time.monotonic() > send_at:
                self._send(None)
                send_at = time.monotonic() + _SEND_SECONDS

    def _send(self, end: str | None) -> None:
        self._slot.enter(Phase.IDLE)
        flush_streams()
        self._to_trainer.send(self._maker.take(end))

    def _read_one(self, position: int) -> str | None:
        """Returns how a stream ended, if it did."""
        name, has_sample = None, False
        try:
            sample = self._fetch(position)
            has_sample = True
            traits = traits_of(sample)
            provenance.stop()
            name = self._task.hooks.id_of(sample)
            self._task.hooks.check(sample)
        except _Ended:
            # A generator that has raised gives nothing more, whatever was still to come.
            return "stopped" if self._failures_in_a_row else "ended"
        except _Lost as lost:
            provenance.stop()
            self._maker.add_error(lost.hidden.sample, "hidden-error", lost.hidden.error)
        except BaseException as error:
            provenance.stop()
            known = self._origin.provenance()
            if not (has_sample and known.files):
                known = self._origin.provenance_of(error)
            self._maker.add_error(known._replace(id=name), "dataset-error", describe(error))
        else:
            self._maker.add(self._origin.provenance()._replace(id=name), traits)
        return "stopped" if self._failures_in_a_row >= _MOST_FAILURES_IN_A_ROW else None

    def _note(self, position: int) -> None:
        self._slot.note_index(position, position)
        self._slot.phase = Phase.FETCH

    def _fetch(self, position: int) -> Any:
        task = self._task
        index = position if task.keys is None else task.keys[position]
        self._origin.begin(index)
        self._note(position)
        sample = self._traced(read_sample, task.dataset, index, task.batched)
        if self._heard:
            raise _Lost(self._heard[0])
        return sample

    def _traced(self, read: Callable[..., Any], *arguments: Any) -> Any:
        if not self._task.may_hide_errors:
            return read(*arguments)
        self._heard.clear()
        with self._hidden_errors.tracing(
            self._origin, self._task.is_stream, waits_for_error=self._has_wires
        ):
            return read(*arguments)


class _StreamReader(_Reader):
    """A record that the stream skips takes a position, as the items do."""

    def __init__(self, task: Task, slot: Slot, to_trainer: Connection) -> None:
        super().__init__(task, slot, to_trainer)
        self._items: Iterator[Any] | None = None
        self._position = 0
        #: What the stream has skipped on its way to an item, and then that item or its error.
        self._waiting: collections.deque[tuple[Any, BaseException | None]] = collections.deque()

    def _fetch(self, position: int) -> Any:
        # A stream cannot be entered in the middle, so what the journal has is read past.
        while self._position < position:
            try:
                self._next()
            except _Ended:
                raise
            except BaseException:
                continue
        return self._next()

    def _next(self) -> Any:
        if not self._waiting:
            self._read_ahead()
        self._position += 1
        item, error = self._waiting.popleft()
        if error is None:
            self._failures_in_a_row = 0
            return item
        if not isinstance(error, _Ended | _Lost):
            self._failures_in_a_row += 1
        raise error

    def _read_ahead(self) -> None:
        self._origin.begin_item()
        self._note(self._position)
        last: list[tuple[Any, BaseException | None]]
        try:
            if self._items is None:
                # If `__iter__` raises, the stream is empty from then on.
                self._items = iter(())
                self._items = iter(self._task.dataset)
            last = [(self._traced(next, self._items), None)]
        except StopIteration:
            last = [(None, _Ended())]
        except BaseException as error:
            last = [(None, error)]
        instead = self._heard[-1].instead if self._heard and not last[0][1] else None
        # A None that did not arrive was dropped by a builtin, such as `filter`.
        if instead is Instead.STAND_IN or (instead is Instead.NONE and is_none(last[0][0])):
            # The item is a stand-in, and the error that it stands for takes its position.
            last = []
        self._waiting += [*((None, _Lost(each)) for each in self._heard), *last]


# What the trainer gives to each of a scan's readers.


@dataclass(frozen=True)
class Importable:
    """A spawned reader unpickles this first, and can then import the dataset's module."""

    module_files: Mapping[str, str]

    def __reduce__(self) -> tuple[Any, ...]:
        return make_importable, (dict(self.module_files),)


@dataclass(frozen=True)
class Task:
    part: int
    dataset: Any
    is_stream: bool
    #: The index at each position. None if the two are the same.
    keys: Sequence[Any] | None
    #: Whether several keys print alike, so that a report must add each one's position.
    keys_look_alike: bool
    #: Whether the loader would read through `__getitems__`, where there is one.
    batched: bool
    worker_init_fn: Callable[[int], object] | None
    hooks: SampleHooks
    #: The number of workers that the dataset is told of. 0 reads as a loader with no workers does.
    workers: int
    seed: int
    #: Holds the board on which readers note what they are doing.
    folder: str
    #: Whether hidden errors are sought, and the dataset has a likely `except` block.
    may_hide_errors: bool

    def shown_index(self, position: int) -> Any:
        """In builtin types. None if it is the position."""
        if self.keys is None:
            return None
        _, (shown,) = records.plain_request(self.keys[position], batched=False)
        return f"{shown} (key {position})" if self.keys_look_alike else shown


# Gathers what a reader learns of consecutive samples into a block for the journal.


class BlockMaker:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._told_places: set[str] = set()
        self.begin(0)

    def begin(self, start: int) -> None:
        self._block = JournalBlock(self._task.part, start)
        self._outlines: dict[tuple[Trait, ...], int] = {}

    def add(self, sample: Provenance, traits: tuple[Trait, ...]) -> None:
        self._add_entry(sample, self._outlines.setdefault(traits, len(self._outlines)))

    def add_error(self, sample: Provenance | None, code: str, info: ErrorInfo) -> None:
        cause = " ".join(str(info).split())
        if len(cause) > _LONGEST_CAUSE:
            cause = f"{cause[:_LONGEST_CAUSE]}..."
        self.add_fault(sample or Provenance(), code, cause, info.frames)

    def add_fault(self, sample: Provenance, code: str, cause: str, frames: Sequence[Frame]) -> None:
        theirs = [frame for frame in frames if origin_of(frame.file) != "plugin"]
        place = f"{theirs[-1].function}:{theirs[-1].line}" if theirs else ""
        is_new = place not in self._told_places
        self._told_places.add(place)
        fault = Fault(code, cause, list(frames) if is_new else [], place)
        self._block.faults[self._block.positions.stop] = fault
        self._add_entry(sample, None)

    def _add_entry(self, sample: Provenance, outline: int | None) -> None:
        index = self._task.shown_index(self._block.positions.stop)
        entry = Entry(outline, list(sample.files) or None, sample.record, sample.id, index)
        self._block.entries.append(entry)

    def take(self, end: str | None) -> JournalBlock:
        """The next block begins where this one stops."""
        block = self._block
        numbers: dict[Trait, int] = {}
        block.outlines = [
            [numbers.setdefault(trait, len(numbers)) for trait in traits]
            for traits in self._outlines
        ]
        block.traits, block.end = list(numbers), end
        self.begin(block.positions.stop)
        return block
