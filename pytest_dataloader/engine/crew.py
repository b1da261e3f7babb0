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

from ..model.events import Exited, Phase, Place
from . import probe, warm, worker
from .channel import SLOTS
from .pickles import find_culprits
from .queues import CountingQueue

_FIRST_PAUSE, _LONGEST_PAUSE = 0.0002, 0.005


class _Boot:
    """Travels with multiprocessing's preparation data, and starts the probe when unpickled."""

    def __init__(self, ticket: probe.Ticket) -> None:
        self._ticket = ticket

    def __reduce__(self) -> tuple[Any, ...]:
        return worker.boot, (self._ticket,)


class _Worker(multiprocessing.process.BaseProcess):
    ticket: probe.Ticket

    def start(self) -> None:
        this = probe.current()
        real = multiprocessing.spawn.get_preparation_data
        setattr(  # noqa: B010
            multiprocessing.spawn,
            "get_preparation_data",
            lambda name: {**real(name), "dataloader": _Boot(self.ticket)},
        )
        outer = Phase(this.slot.phase)
        this.slot.enter(Phase.START)
        try:
            super().start()
        except Exception as error:
            pickled = this.plan.cell.start != "fork"
            roots = {name: root for name, root in this.roots.items() if name != "loader"}
            this.report(Phase.START, error, culprits=find_culprits(roots) if pickled else ())
            raise
        finally:
            multiprocessing.spawn.get_preparation_data = real
            this.slot.enter(outer)
        this.channel.slot(self.ticket.slot).pid = self.pid

    def run(self) -> None:
        worker.run(self.ticket, super().run)

    def terminate(self) -> None:
        if self.is_alive():
            probe.current().channel.slot(self.ticket.slot).dismissed = True
        super().terminate()


class _Forked(_Worker, contexts.ForkProcess):
    pass


class _Spawned(_Worker, contexts.SpawnProcess):
    pass


class _Served(_Worker, contexts.ForkServerProcess):
    pass


class _Warm(_Spawned):
    @staticmethod
    def _Popen(process: Any) -> Any:
        return warm.Popen(process)


class Crew(contexts.BaseContext):
    """One loader's workers."""

    #: Of every loader in this trainer, since a script has several.
    _everyone: list[tuple[Crew, _Worker, list[CountingQueue]]] = []  # noqa: RUF012

    def __init__(self, workers: int, loader: int) -> None:
        self._probe = probe.current()
        self._name = self._probe.plan.cell.start
        self._size, self._loader = workers, loader
        self.epoch = 0
        self.started = 0

    def __reduce__(self) -> tuple[Any, ...]:
        # A dataset or a collate method may hold its loader.
        return multiprocessing.get_context, (self._name,)

    def Queue(self, maxsize: int = 0) -> CountingQueue:
        made = CountingQueue(maxsize, ctx=self)
        made.wait_for = self._wait_for
        return made

    def Process(self, *args: Any, **kwargs: Any) -> _Worker:
        kinds = {"fork": _Forked, "spawn": _Spawned, "forkserver": _Served}
        process: _Worker = (_Warm if self._probe.plan.warm else kinds[self._name])(*args, **kwargs)
        everyone = Crew._everyone
        everyone[:] = [entry for entry in everyone if not self._has_left(entry[1])]
        taken = {entry[1].ticket.slot for entry in everyone}
        number = next(number for number in range(1, SLOTS) if number not in taken)
        place = Place(self._loader, self.epoch, 0, self.started % self._size)
        slot = self._probe.channel.claim(number)
        slot.loader, slot.epoch, slot.worker = place.loader, place.epoch, place.worker
        process.ticket = replace(self._probe.ticket, slot=number, place=place)
        queues = [arg for arg in kwargs.get("args", ()) if isinstance(arg, CountingQueue)]
        everyone.append((self, process, queues))
        self.started += 1
        return process

    def _slot(self, process: _Worker) -> Any:
        return self._probe.channel.slot(process.ticket.slot)

    def _has_left(self, process: _Worker) -> bool:
        slot = self._slot(process)
        return bool(slot.phase == Phase.DONE or slot.dismissed) and process.exitcode is not None

    def forget_finished(self) -> None:
        """Lets go of finished workers' pipes and semaphores, as a plain loader would."""
        Crew._everyone[:] = [entry for entry in Crew._everyone if not self._has_left(entry[1])]

    def _working(self) -> list[tuple[_Worker, list[CountingQueue]]]:
        return [
            (process, queues)
            for crew, process, queues in Crew._everyone
            if crew is self and process.pid and process.ticket.slot in self._probe.channel.active()
        ]

    def _wait_for(self, reader: Any, timeout: float) -> bool:
        """Waits for a result. torch would take five seconds to notice some deaths."""
        deadline = time.monotonic() + timeout
        while True:
            working = {process.sentinel: process for process, _ in self._working()}
            left = max(0, deadline - time.monotonic())
            ready = multiprocessing.connection.wait([reader, *working], left)
            if reader in ready or not ready:
                return bool(ready)
            for sentinel in ready:
                working[sentinel].join(1)  # type: ignore[index]
            if self.report_deaths():
                return False

    def report_deaths(self) -> bool:
        dead = [process for process, _ in self._working() if process.exitcode is not None]
        # A worker may have finished between the two looks.
        dead = [process for process in dead if not self._has_left(process)]
        for process in dead:
            self._probe.emit(Exited(process.ticket.slot, process.pid or 0, process.exitcode))
        return bool(dead)

    def _is_idle(self, process: _Worker, queues: list[CountingQueue]) -> bool:
        slot = self._slot(process)
        if slot.phase != Phase.IDLE or slot.answered < max((q.puts for q in queues), default=0):
            return False
        if slot.sent == slot.queued:
            return True
        # Data that is not in tensors fills the pipe, and then no more is pickled.
        return bool(slot.pickled > slot.sent) and any(q.is_full_pipe() for q in queues)

    def wait_until_full(self) -> None:
        """Returns when every worker has made and sent all that it was asked for, or one is dead."""
        pause = _FIRST_PAUSE
        while not all(self._is_idle(*entry) for entry in self._working()):
            if self.report_deaths():
                return
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)


def skip_main_module() -> None:
    """Keeps spawned workers from importing a main module that is no file, as in a notebook."""
    main = sys.modules["__main__"]
    if str(getattr(main, "__file__", "")).startswith("<"):
        del main.__file__
