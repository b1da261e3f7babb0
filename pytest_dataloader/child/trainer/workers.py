"""The trainer's list of its workers, of every loader: which are busy, and how each ended.

`WorkerContext` adds them. A worker's state is read from its slot, and never asked of it.
"""

from __future__ import annotations

import time
from dataclasses import dataclass

from pytest_dataloader.child.taps.queues import CountingQueue
from pytest_dataloader.child.taps.reporter import current_reporter
from pytest_dataloader.child.trainer.worker_processes import WorkerProcess
from pytest_dataloader.protocol.channel import Slot
from pytest_dataloader.protocol.faults import ProcessState
from pytest_dataloader.protocol.progress import Exited, Note, Phase

_FIRST_PAUSE, _LONGEST_PAUSE = 0.0002, 0.005


@dataclass(frozen=True, eq=False)
class Worker:
    """A worker as the trainer sees it."""

    process: WorkerProcess
    queues: list[CountingQueue]
    #: The number of its loader.
    loader: int

    @property
    def slot(self) -> Slot:
        return current_reporter().channel.slot(self.process.setup.slot)

    @property
    def is_done(self) -> bool:
        return bool(self.slot.phase == Phase.DONE or self.slot.dismissed)

    @property
    def has_left(self) -> bool:
        return self.is_done and self.process.exitcode is not None

    @property
    def is_idle(self) -> bool:
        slot = self.slot
        asked = max((queue.puts for queue in self.queues), default=0)
        if slot.phase != Phase.IDLE or slot.answered < asked:
            return False
        if slot.sent == slot.queued:
            return True
        # Data that is not in tensors fills the pipe, and then no more is pickled.
        return bool(slot.pickled > slot.sent) and any(q.is_full_pipe() for q in self.queues)


#: The workers of every loader in this trainer.
known: list[Worker] = []


def working() -> list[Worker]:
    return [worker for worker in known if worker.process.pid and not worker.is_done]


def report_deaths() -> bool:
    dead = [worker for worker in working() if worker.process.exitcode is not None]
    # A worker may have finished between the two looks.
    dead = [worker for worker in dead if not worker.is_done]
    for worker in dead:
        process = worker.process
        current_reporter().emit(Exited(process.setup.slot, process.pid or 0, process.exitcode))
    return bool(dead)


def report_bad_exits() -> None:
    """Lets go of finished workers, as a plain loader would, and tells of any that died leaving."""
    reporter = current_reporter()
    for worker in [each for each in known if each.has_left]:
        known.remove(worker)
        slot, code = worker.slot, worker.process.exitcode
        if code and not slot.dismissed:
            frames = reporter.channel.dumped_stack(worker.process.setup.slot)
            state = ProcessState(
                slot.worker, Phase.DONE, frames=frames, code=code, place=slot.place
            )
            reporter.emit(Note("died_leaving", state))


def wait_until_full(patience: float) -> bool:
    """Returns when every worker has made and sent all that it was asked for, or one is dead.

    False if none of them has made any progress for `patience` seconds.
    """
    pause, ticks, moved_at = _FIRST_PAUSE, None, 0.0
    while busy := [worker.slot for worker in working() if not worker.is_idle]:
        if report_deaths():
            break
        before, ticks = ticks, [slot.ticks for slot in busy]
        if ticks != before or any(slot.phase == Phase.BOOT for slot in busy):
            moved_at = time.monotonic()
        elif time.monotonic() > moved_at + patience:
            return False
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
    return True
