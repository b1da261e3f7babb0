"""The trainer's list of its workers, of every loader: which are busy, and how each ended.

`WorkerGroup` adds them. A worker's state is read from its slot, and never asked of it.
"""

from __future__ import annotations

import contextlib
import weakref
from dataclasses import dataclass
from typing import Any

from pytest_dataloader.child.taps import queues
from pytest_dataloader.child.taps.reporter import current_reporter
from pytest_dataloader.protocol import stalls
from pytest_dataloader.protocol.channel import Slot
from pytest_dataloader.protocol.faults import DiedLeaving, ProcessState
from pytest_dataloader.protocol.progress import Exited, Phase


@dataclass(frozen=True, eq=False)
class Worker:
    """A worker as the trainer sees it."""

    process: Any
    slot_number: int
    #: Weak, since a queue keeps its pipe and its semaphores for as long as it lives.
    queues: list[weakref.ref[Any]]
    #: The number of its loader.
    loader: int
    #: Its loader is not torch's, so nothing tells whether it is at work.
    is_foreign: bool = False

    @property
    def slot(self) -> Slot:
        return current_reporter().channel.slot(self.slot_number)

    @property
    def is_done(self) -> bool:
        return bool(self.slot.phase == Phase.DONE or self.slot.dismissed)

    @property
    def has_left(self) -> bool:
        return self.is_done and self.process.exitcode is not None

    @property
    def is_idle(self) -> bool:
        if self.is_foreign:
            return True
        slot = self.slot
        alive = list(filter(None, (queue() for queue in self.queues)))
        asked = max(map(queues.puts_into, alive), default=0)
        if slot.phase != Phase.IDLE or slot.answered < asked:
            return False
        if slot.sent == slot.queued:
            return True
        # Data that is not in tensors fills the pipe, and then no more is pickled.
        return bool(slot.pickled > slot.sent) and any(map(queues.is_full_pipe, alive))


#: The workers of every loader in this trainer.
known: list[Worker] = []


def find(process: Any) -> Worker | None:
    return next((worker for worker in known if worker.process is process), None)


def working() -> list[Worker]:
    return [worker for worker in known if worker.process.pid and not worker.is_done]


def report_deaths() -> bool:
    dead = [worker for worker in working() if worker.process.exitcode is not None]
    # A worker may have finished between the two looks.
    dead = [worker for worker in dead if not worker.is_done]
    for worker in dead:
        process = worker.process
        current_reporter().emit(Exited(worker.slot_number, process.pid or 0, process.exitcode))
    return bool(dead)


def forget_the_dead() -> None:
    """For a job that may go on after a death. Each process object holds two descriptors."""
    report_deaths()
    report_bad_exits()
    for worker in [each for each in known if each.process.exitcode is not None]:
        _forget(worker)


def _forget(worker: Worker) -> None:
    # Another thread, or a finalizer, may have done so already.
    with contextlib.suppress(ValueError):
        known.remove(worker)


def report_bad_exits() -> None:
    """Lets go of finished workers, as a plain loader would, and tells of any that died leaving."""
    reporter = current_reporter()
    for worker in [each for each in known if each.has_left]:
        _forget(worker)
        slot, code = worker.slot, worker.process.exitcode
        if code and not slot.dismissed:
            frames = reporter.channel.dumped_stack(worker.slot_number)
            state = ProcessState(
                slot.worker, Phase.DONE, frames=frames, code=code, place=slot.place
            )
            reporter.emit(DiedLeaving(state))


def wait_until_full(patience: float) -> bool:
    """Returns when every worker has made and sent all that it was asked for, or one is dead.

    False if none of them has made any progress for `patience` seconds.
    """

    def busy() -> list[Slot] | None:
        slots = [worker.slot for worker in working() if not worker.is_idle]
        return slots if slots and not report_deaths() else None

    return stalls.wait_for(busy, patience, lambda slot: slot.phase == Phase.BOOT)
