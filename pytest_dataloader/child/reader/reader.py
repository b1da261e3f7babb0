"""A reader's life: it becomes a worker as torch's are, and reads each block that it is sent.

It notes the position in its slot before each read. If it then dies or hangs, the trainer blames
that sample and starts another reader.
"""

from __future__ import annotations

import faulthandler
import os
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

import torch

from pytest_dataloader.child.reader.stretches import StretchMaker
from pytest_dataloader.child.reader.task import Task
from pytest_dataloader.child.taps import trail
from pytest_dataloader.compat import torch_internals
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.objects import generators
from pytest_dataloader.objects.exceptions import describe
from pytest_dataloader.objects.traits import traits_of
from pytest_dataloader.protocol.channel import Channel, Slot
from pytest_dataloader.protocol.progress import Phase
from pytest_dataloader.protocol.signals import DUMP_STACK, answer_with_stack
from pytest_dataloader.system import descriptors
from pytest_dataloader.system.streams import flush_streams

#: Slow samples are sent this often, so that the progress shows and a kill loses little.
_SEND_SECONDS = 0.5
#: A stream that raises this many times in a row is stuck at one item.
_MOST_FAILURES_IN_A_ROW = 1000


def main(_importable: None, task: Task, number: int, to_trainer: Connection) -> None:
    """Sends stretches, or one text that says why it cannot read."""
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


class _Reader:
    def __init__(self, task: Task, slot: Slot, to_trainer: Connection) -> None:
        self._task, self._slot, self._to_trainer = task, slot, to_trainer
        self._trail = trail.Trail(slot, task.dataset, task.folder)
        self._maker = StretchMaker(task)
        self._failures_in_a_row = 0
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
        name = None
        try:
            sample = self._fetch(position)
            traits = traits_of(sample)
            trail.stop()
            name = self._task.hooks.id_of(sample)
            self._task.hooks.check(sample)
        except _Ended:
            # A generator that has raised gives nothing more, whatever was still to come.
            return "stopped" if self._failures_in_a_row else "ended"
        except BaseException as error:
            trail.stop()
            self._trail.add_named_by(error)
            self._maker.add_error(self._trail.provenance()._replace(id=name), error)
        else:
            self._maker.add(self._trail.provenance()._replace(id=name), traits)
        return "stopped" if self._failures_in_a_row >= _MOST_FAILURES_IN_A_ROW else None

    def _note(self, position: int) -> None:
        self._slot.note_index(position, position)
        self._slot.phase = Phase.FETCH

    def _fetch(self, position: int) -> Any:
        task = self._task
        index = position if task.keys is None else task.keys[position]
        self._trail.begin(index)
        self._note(position)
        if not (task.batched and getattr(task.dataset, "__getitems__", None)):
            return task.dataset[index]
        batch = task.dataset.__getitems__([index])
        return batch[0] if type(batch) is list and len(batch) == 1 else batch


class _StreamReader(_Reader):
    def __init__(self, task: Task, slot: Slot, to_trainer: Connection) -> None:
        super().__init__(task, slot, to_trainer)
        self._items: Iterator[Any] | None = None
        self._position = 0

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
        self._trail.begin_item()
        self._note(self._position)
        self._position += 1
        try:
            if self._items is None:
                # If `__iter__` raises, the stream is empty from then on.
                self._items = iter(())
                self._items = iter(self._task.dataset)
            item = next(self._items)
        except StopIteration:
            raise _Ended from None
        except BaseException:
            self._failures_in_a_row += 1
            raise
        self._failures_in_a_row = 0
        return item
