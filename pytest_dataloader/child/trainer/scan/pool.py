"""Keeps a scan's readers at work on one dataset, and replaces each that dies or hangs."""

from __future__ import annotations

import contextlib
import multiprocessing.connection
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pytest_dataloader.child.reader import reader
from pytest_dataloader.child.reader.stretches import StretchMaker
from pytest_dataloader.child.reader.task import Importable, Task
from pytest_dataloader.child.taps.reporter import current_reporter
from pytest_dataloader.child.trainer.scan.blocks import Blocks
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.statuses import exit_status
from pytest_dataloader.objects.exceptions import describe
from pytest_dataloader.protocol.channel import Channel
from pytest_dataloader.protocol.journal import Stretch
from pytest_dataloader.protocol.progress import Phase
from pytest_dataloader.protocol.signals import DUMP_STACK, ask

_LOOK_SECONDS = 0.1
#: A reader may take this long to start, or `stall` if that is more.
_STARTING_SECONDS = 120.0
#: How long a stuck reader gets to write its stack, and a finished one to leave.
_DUMP_SECONDS, _LEAVING_SECONDS = 0.2, 2.0
#: Readers that die this often in a row, and never at a sample, will not do better.
_MOST_UNEXPLAINED = 3


@dataclass
class _Running:
    number: int
    process: Any
    pipe: Any
    #: What it has been asked for, and has not yet sent.
    block: range = range(0)
    ticks: int = -1
    moved_at: float = 0.0


class Pool:
    def __init__(
        self, task: Task, context: Any, blocks: Blocks, record: Callable[[Stretch], None]
    ) -> None:
        self._task, self._context, self._blocks, self._record = task, context, blocks, record
        self._reporter = current_reporter()
        self._stall = self._reporter.plan.settings.stall
        self._board = Channel(task.folder)
        self._readers: dict[int, _Running] = {}
        self._unexplained = 0

    def run(self) -> None:
        while not self._blocks.is_hopeless and (busy := self._hand_out()):
            # The monitor judges this process alone, and waiting for the readers is its work.
            self._reporter.slot.enter(Phase.LOOP)
            multiprocessing.connection.wait([each.pipe for each in busy], _LOOK_SECONDS)
            for running in busy:
                self._look_after(running)
        self._dismiss()

    def _hand_out(self) -> list[_Running]:
        """Returns the readers that have work."""
        for number in range(max(1, self._task.workers)):
            running = self._readers.get(number)
            if not (running and running.block) and (block := self._blocks.take()):
                running = running or self._start(number)
                running.block, running.moved_at = block, time.monotonic()
                # If it has died meanwhile, the next look shows that.
                with contextlib.suppress(OSError):
                    running.pipe.send(block)
        return [each for each in self._readers.values() if each.block]

    def _start(self, number: int) -> _Running:
        self._reporter.slot.enter(Phase.START)
        self._board.claim(number)
        ours, theirs = multiprocessing.connection.Pipe()
        importable = Importable(self._reporter.setup.module_files)
        process = self._context.Process(
            target=reader.main, args=(importable, self._task, number, theirs)
        )
        try:
            with theirs:
                process.start()
        except Exception as error:
            start = self._context.get_start_method()
            raise UsageError(
                f"a reader cannot be started by {start} ({describe(error)}); `check` tells why"
            ) from None
        self._readers[number] = _Running(number, process, ours)
        return self._readers[number]

    def _look_after(self, running: _Running) -> None:
        # What a dead reader had sent is taken first, so that it is not read again.
        code = running.process.exitcode
        self._receive(running)
        if code is not None:
            self._replace(running, "worker-crash", f"died with {exit_status(code)}")
        elif running.block and self._is_stuck(running):
            ask(running.process.pid, DUMP_STACK)
            time.sleep(_DUMP_SECONDS)
            if self._is_stuck(running):
                running.process.kill()
                running.process.join(_LEAVING_SECONDS)
                self._replace(running, "hang", f"made no progress for {self._stall:g} s")

    def _receive(self, running: _Running) -> None:
        while True:
            try:
                # On Windows the question itself fails once the reader is gone.
                if not running.pipe.poll():
                    return
                message = running.pipe.recv()
            except (EOFError, OSError):
                running.process.join(_LOOK_SECONDS)
                return
            if isinstance(message, str):
                raise UsageError(message)
            self._unexplained = 0
            self._record(message)
            running.block = range(0) if message.end else running.block[len(message.entries) :]

    def _is_stuck(self, running: _Running) -> bool:
        slot, now = self._board.slot(running.number), time.monotonic()
        if slot.ticks != running.ticks:
            running.ticks, running.moved_at = slot.ticks, now
        patience = self._stall
        if slot.phase != Phase.FETCH:
            patience = max(patience, _STARTING_SECONDS)
        return now > running.moved_at + patience

    def _replace(self, running: _Running, code: str, cause: str) -> None:
        """Blames the sample in hand, and leaves the rest of the block to the next reader."""
        del self._readers[running.number]
        running.pipe.close()
        slot, block = self._board.slot(running.number), running.block
        if slot.phase != Phase.FETCH or slot.index not in block:
            self._unexplained += 1
            if self._unexplained >= _MOST_UNEXPLAINED:
                raise UsageError(f"a reader {cause} before it came to a sample; `check` tells why")
            self._blocks.put_back(block)
            return
        maker = StretchMaker(self._task)
        maker.begin(slot.index)
        maker.add_fault(slot.provenance(), code, cause, self._board.dumped_stack(running.number))
        self._record(maker.take("stopped" if self._task.is_stream else None))
        self._blocks.put_back(range(block.start, slot.index), range(slot.index + 1, block.stop))

    def _dismiss(self) -> None:
        """A reader that has work left, or that does not leave by itself, is killed."""
        deadline = time.monotonic() + _LEAVING_SECONDS
        for running in self._readers.values():
            with contextlib.suppress(OSError), running.pipe:
                running.pipe.send(None)
        for running in self._readers.values():
            self._reporter.slot.enter(Phase.START)
            running.process.join(0 if running.block else max(0, deadline - time.monotonic()))
            running.process.kill()
        self._board.close()
