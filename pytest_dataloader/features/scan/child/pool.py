"""Keeps a scan's readers at work on one dataset, and replaces each that dies or hangs."""

from __future__ import annotations

import collections
import contextlib
import math
import multiprocessing.connection
import os
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from pytest_dataloader.child.taps.reporter import current_reporter
from pytest_dataloader.child.taps.unfinished import Killer
from pytest_dataloader.features.scan.child import reader
from pytest_dataloader.features.scan.child.reader import BlockMaker, Importable, Task
from pytest_dataloader.features.scan.journal import Coverage, JournalBlock
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.statuses import exit_status
from pytest_dataloader.objects.exceptions import describe
from pytest_dataloader.protocol.channel import Channel
from pytest_dataloader.protocol.progress import Phase
from pytest_dataloader.protocol.signals import DUMP_STACK, ask
from pytest_dataloader.protocol.stalls import TRANSFER_STALLS, StallClock

_LOOK_SECONDS = 0.1
#: A reader may take this long to start, or `stall` if that is more.
_STARTING_SECONDS = 120.0
#: How long a stuck reader gets to write its stack, and a finished one to leave.
_DUMP_SECONDS, _LEAVING_SECONDS = 0.2, 2.0
#: Reads that began within this time of each other may have raced for one lock.
_RACE_SECONDS = 1.0
#: Readers that die this often in a row, and never at a sample, will not do better.
_MOST_UNEXPLAINED = 3
_PROBES = 32
#: Each hang takes a whole `stall`, so fewer of them are waited for.
_MOST_HANGS = 4
#: A crash costs the unsent part of a block, and a block costs a message each way.
_LARGEST_BLOCK = 128
#: Each reader gets at least this many blocks, so that they all end at about the same time.
_BLOCKS_PER_READER = 32


@dataclass
class _Running:
    number: int
    process: Any
    pipe: Any
    clock: StallClock
    #: What it has been asked for, and has not yet sent.
    block: range = range(0)
    #: When it was last taken to be waiting for another reader's transfer.
    excused_at: float = -math.inf


class Pool:
    def __init__(
        self, task: Task, context: Any, blocks: Blocks, record: Callable[[JournalBlock], None]
    ) -> None:
        self._task, self._context, self._blocks, self._record = task, context, blocks, record
        self._reporter = current_reporter()
        self._stall = self._reporter.plan.settings.stall
        self._board = Channel(task.folder)
        self._killer = Killer(self._reporter.channel, self._reporter.plan, reaper=os.getppid())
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
                running.block = block
                running.clock.restart(time.monotonic())
                # If it has died meanwhile, the next look shows that.
                with contextlib.suppress(OSError):
                    running.pipe.send(block)
        return [each for each in self._readers.values() if each.block]

    def _start(self, number: int) -> _Running:
        self._reporter.slot.enter(Phase.START)
        # Its first sample gets no more time than any other.
        self._board.claim(number).warmed = True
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
        self._board.slot(number).pid = process.pid
        clock = StallClock(self._stall, [self._reporter.channel.folder, self._task.folder])
        self._readers[number] = _Running(number, process, ours, clock)
        return self._readers[number]

    def _look_after(self, running: _Running) -> None:
        # What a dead reader had sent is taken first, so that it is not read again.
        code = running.process.exitcode
        self._receive(running)
        if code is not None:
            self._replace(running, "worker-crash", f"died with {exit_status(code)}")
        elif running.block and self._is_stuck(running):
            # This may take longer than a short stall, and the monitor is patient with a start.
            self._reporter.slot.enter(Phase.START)
            ask(running.process.pid, DUMP_STACK)
            time.sleep(_DUMP_SECONDS)
            if self._is_stuck(running):
                cause = f"made no progress for {self._stall:g} s"
                if running.clock.is_transferring(time.monotonic()):
                    cause = f"was still moving bytes after {TRANSFER_STALLS * self._stall:g} s"
                self._kill(running)
                running.process.join(_LEAVING_SECONDS)
                self._replace(running, "hang", cause)

    def _kill(self, running: _Running) -> None:
        others = [each for each in self._readers.values() if each is not running and each.block]
        slot = self._board.slot(running.number)
        self._killer.kill([slot.pid], [slot], spared=[each.process.pid for each in others])
        running.process.kill()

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
        slot, clock, now = self._board.slot(running.number), running.clock, time.monotonic()
        if not clock.has_stalled([slot], now):
            return False
        if slot.phase != Phase.FETCH:
            return now > clock.progressed_at + _STARTING_SECONDS
        # It may be waiting at a lock for a file that another reader is still fetching.
        for other in (each.clock for each in self._readers.values() if each is not running):
            began_first = other.progressed_at < clock.progressed_at + _RACE_SECONDS
            if began_first and other.is_transferring(now):
                running.excused_at = now
        return now > running.excused_at + self._stall

    def _replace(self, running: _Running, code: str, cause: str) -> None:
        """Blames the sample in hand, and leaves the rest of the block to the next reader."""
        del self._readers[running.number]
        running.pipe.close()
        slot, block = self._board.slot(running.number), running.block
        slot.dismissed = True
        if slot.phase != Phase.FETCH or slot.index not in block:
            self._unexplained += 1
            if self._unexplained >= _MOST_UNEXPLAINED:
                raise UsageError(f"a reader {cause} before it came to a sample; `check` tells why")
            self._blocks.put_back(block)
            return
        maker = BlockMaker(self._task)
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
            if running.process.exitcode is None:
                self._kill(running)
            running.block = range(0)
            self._board.slot(running.number).dismissed = True
        self._board.close()


# Decides which block of a dataset is read next, and when reading on is of no use.
#
# A scan begins with single samples from all over the dataset. If they all fail, the cause is not in
# the samples, and the scan stops.


class Blocks:
    def __init__(
        self, share: range | None, limit: int | None, done: Coverage, readers: int
    ) -> None:
        """`share` is None for a whole stream."""
        self._done = done
        wanted = range(sys.maxsize) if share is None else share
        wanted = range(wanted.start, min(wanted.stop, limit or sys.maxsize))
        self._size = max(1, min(_LARGEST_BLOCK, len(wanted) // (readers * _BLOCKS_PER_READER)))
        self._probes = range(0)
        if share is not None and not self.gave_a_sample:
            self._probes = wanted[:: max(1, len(wanted) // _PROBES)]
        self._hangs = 0
        self._again: collections.deque[range] = collections.deque()
        self._new = self._divide(wanted)

    def _divide(self, wanted: range) -> Iterator[range]:
        edges = [wanted.start, wanted.stop]
        edges[1:1] = [edge for probe in self._probes for edge in (probe, probe + 1)]
        pieces = list(map(range, edges, edges[1:]))
        # The probes are the pieces at odd places, and go first.
        for piece in [*pieces[1::2], *pieces[::2]]:
            for gap in self._done.gaps(piece):
                for start in range(0, len(gap), self._size):
                    yield gap[start : start + self._size]

    def take(self) -> range | None:
        block = self._again.popleft() if self._again else next(self._new, None)
        if block and self._done.end_at is not None:
            block = range(block.start, min(block.stop, self._done.end_at))
        return block or None

    def put_back(self, *blocks: range) -> None:
        self._again.extend(filter(None, blocks))

    def note(self, journal_block: JournalBlock) -> None:
        """Is called once the block has been added to `done`."""
        self._hangs += sum(fault.code == "hang" for fault in journal_block.faults.values())

    @property
    def gave_a_sample(self) -> bool:
        return self._done.failed < self._done.read

    @property
    def is_hopeless(self) -> bool:
        if not self._probes or self.gave_a_sample:
            return False
        unread = (self._done.gaps(range(probe, probe + 1)) for probe in self._probes)
        return self._hangs >= _MOST_HANGS or not any(unread)
