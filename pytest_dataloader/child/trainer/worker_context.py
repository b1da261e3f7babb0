"""The multiprocessing context that the trainer gives a loader, and the workers made through it.

The workers are torch's own. Seeing each process and queue tells which workers really started,
when their prefetch is full, and how one died.
"""

from __future__ import annotations

import multiprocessing.connection
import multiprocessing.context as contexts
import multiprocessing.spawn
import sys
import time
from dataclasses import replace
from typing import Any

from pytest_dataloader.child.taps.queues import CountingQueue
from pytest_dataloader.child.taps.reporter import current_reporter
from pytest_dataloader.child.trainer.worker_processes import (
    BY_START_METHOD,
    ForeignWorker,
    WarmWorker,
    WorkerProcess,
)
from pytest_dataloader.child.trainer.workers import (
    Worker,
    known,
    report_bad_exits,
    report_deaths,
    working,
)
from pytest_dataloader.model.places import Place
from pytest_dataloader.protocol.channel import SLOTS

#: Deaths are looked for this often, since a worker's own child can keep its sentinel open.
_LOOK = 0.1


class WorkerContext(contexts.BaseContext):
    """One loader's workers."""

    def __init__(self, workers: int, loader: int, own_context: Any) -> None:
        self._reporter = current_reporter()
        self._size, self._loader, self._own_context = workers, loader, own_context
        self._name: str = self._reporter.plan.cell.start
        self._epoch = 0
        self.started = 0

    def __reduce__(self) -> tuple[Any, ...]:
        # A dataset or a collate method may hold its loader.
        return multiprocessing.get_context, (self._name,)

    def begin_epoch(self, epoch: int) -> str:
        """Settles the start method at the moment when torch would, and returns it."""
        report_bad_exits()
        self._epoch = epoch
        self._name = (self._own_context or multiprocessing).get_start_method()
        return str(self._name)

    def Queue(self, maxsize: int = 0) -> CountingQueue:
        made = CountingQueue(maxsize, ctx=self)
        made.wait_for = self._wait_for
        return made

    def _new_process(self, *args: Any, **kwargs: Any) -> WorkerProcess:
        if self._name == "spawn" and self._reporter.plan.warm:
            return WarmWorker(*args, **kwargs)
        if self._name in BY_START_METHOD:
            return BY_START_METHOD[self._name](*args, **kwargs)
        process: WorkerProcess = ForeignWorker(*args, **kwargs)
        theirs = self._own_context.Process
        vars(process).update(vars(theirs()) | vars(process), launch=theirs._Popen)
        return process

    def Process(self, *args: Any, **kwargs: Any) -> WorkerProcess:
        process = self._new_process(*args, **kwargs)
        # A process is named after its class, and users' code and logs read that name.
        usual = (self._own_context or multiprocessing).Process.__name__
        process.name = process.name.replace(type(process).__name__, usual, 1)
        report_bad_exits()
        taken = {worker.process.setup.slot for worker in known}
        number = next(number for number in range(1, SLOTS) if number not in taken)
        place = Place(self._loader, self._epoch, 0, self.started % self._size)
        slot = self._reporter.channel.claim(number)
        slot.loader, slot.epoch, slot.worker = place.loader, place.epoch, place.worker
        slot.is_fork = self._name == "fork"
        process.setup = replace(self._reporter.setup, slot=number, place=place, start=self._name)
        queues = [arg for arg in kwargs.get("args", ()) if isinstance(arg, CountingQueue)]
        known.append(Worker(process, queues, self._loader))
        self.started += 1
        return process

    def _wait_for(self, reader: Any, timeout: float) -> bool:
        """Waits for a result. torch would take five seconds to notice some deaths."""
        deadline = time.monotonic() + timeout
        while True:
            own = [worker.process for worker in working() if worker.loader == self._loader]
            by_sentinel = {process.sentinel: process for process in own}
            left = max(0, deadline - time.monotonic())
            ready = multiprocessing.connection.wait([reader, *by_sentinel], min(left, _LOOK))
            if reader in ready:
                return True
            for sentinel in ready:
                by_sentinel[sentinel].join(1)  # type: ignore[index]
            has_death = any(process.exitcode is not None for process in own)
            if (has_death and report_deaths()) or time.monotonic() >= deadline:
                return False


def skip_main_module() -> None:
    """Keeps spawned workers from importing a main module that is no file, as in a notebook."""
    main = sys.modules["__main__"]
    if str(getattr(main, "__file__", "")).startswith("<"):
        del main.__file__
