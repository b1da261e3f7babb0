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
from dataclasses import dataclass, replace
from typing import Any

from pytest_dataloader.child.taps import probe
from pytest_dataloader.child.taps.queues import CountingQueue
from pytest_dataloader.child.trainer import warm_spawn
from pytest_dataloader.child.worker import worker
from pytest_dataloader.model.places import Place
from pytest_dataloader.objects.pickles import find_culprits
from pytest_dataloader.protocol import setup
from pytest_dataloader.protocol.channel import SLOTS, Slot
from pytest_dataloader.protocol.faults import ProcessState
from pytest_dataloader.protocol.progress import Exited, Note, Phase

_FIRST_PAUSE, _LONGEST_PAUSE = 0.0002, 0.005


class _Boot:
    """Travels with multiprocessing's preparation data, and starts the probe when unpickled."""

    def __init__(self, ticket: setup.Ticket) -> None:
        self._ticket = ticket

    def __reduce__(self) -> tuple[Any, ...]:
        return worker.boot, (self._ticket,)


class _Worker(multiprocessing.process.BaseProcess):
    ticket: setup.Ticket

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
            pickled = self.ticket.start != "fork"
            roots = {name: root for name, root in this.roots.items() if name != "loader"}
            culprits = find_culprits(roots, error) if pickled else ()
            this.report(Phase.START, error, culprits=culprits)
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
        return warm_spawn.Popen(process)


class _Foreign(_Worker):
    """A worker of another library's context, such as loky's, which launches it in its own way."""

    _start_method = None

    @staticmethod
    def _Popen(process: Any) -> Any:
        return vars(process).pop("launch")(process)


_KINDS: dict[str, type[_Worker]] = {"fork": _Forked, "spawn": _Spawned, "forkserver": _Served}


@dataclass(frozen=True, eq=False)
class _Member:
    """A worker as the trainer sees it."""

    process: _Worker
    queues: list[CountingQueue]
    crew: Crew

    @property
    def slot(self) -> Slot:
        return probe.current().channel.slot(self.process.ticket.slot)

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
_everyone: list[_Member] = []


def _working() -> list[_Member]:
    return [member for member in _everyone if member.process.pid and not member.is_done]


def report_deaths() -> bool:
    dead = [member for member in _working() if member.process.exitcode is not None]
    # A worker may have finished between the two looks.
    dead = [member for member in dead if not member.is_done]
    for member in dead:
        process = member.process
        probe.current().emit(Exited(process.ticket.slot, process.pid or 0, process.exitcode))
    return bool(dead)


def report_bad_exits() -> None:
    """Lets go of finished workers, as a plain loader would, and tells of any that died leaving."""
    this = probe.current()
    for member in [each for each in _everyone if each.has_left]:
        _everyone.remove(member)
        slot, code = member.slot, member.process.exitcode
        if code and not slot.dismissed:
            frames = this.channel.dumped_stack(member.process.ticket.slot)
            state = ProcessState(
                slot.worker, Phase.DONE, frames=frames, code=code, place=slot.place
            )
            this.emit(Note("died_leaving", state))


def wait_until_full(patience: float) -> bool:
    """Returns when every worker has made and sent all that it was asked for, or one is dead.

    False if none of them has made any progress for `patience` seconds.
    """
    pause, ticks, moved_at = _FIRST_PAUSE, None, 0.0
    while busy := [member.slot for member in _working() if not member.is_idle]:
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


class Crew(contexts.BaseContext):
    """One loader's workers."""

    def __init__(self, workers: int, loader: int, own_context: Any) -> None:
        self._probe = probe.current()
        self._size, self._loader, self._own_context = workers, loader, own_context
        self._name: str = self._probe.plan.cell.start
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

    def _new_process(self, *args: Any, **kwargs: Any) -> _Worker:
        if self._name == "spawn" and self._probe.plan.warm:
            return _Warm(*args, **kwargs)
        if self._name in _KINDS:
            return _KINDS[self._name](*args, **kwargs)
        process: _Worker = _Foreign(*args, **kwargs)
        theirs = self._own_context.Process
        vars(process).update(vars(theirs()) | vars(process), launch=theirs._Popen)
        return process

    def Process(self, *args: Any, **kwargs: Any) -> _Worker:
        process = self._new_process(*args, **kwargs)
        report_bad_exits()
        taken = {member.process.ticket.slot for member in _everyone}
        number = next(number for number in range(1, SLOTS) if number not in taken)
        place = Place(self._loader, self._epoch, 0, self.started % self._size)
        slot = self._probe.channel.claim(number)
        slot.loader, slot.epoch, slot.worker = place.loader, place.epoch, place.worker
        slot.is_fork = self._name == "fork"
        process.ticket = replace(self._probe.ticket, slot=number, place=place, start=self._name)
        queues = [arg for arg in kwargs.get("args", ()) if isinstance(arg, CountingQueue)]
        _everyone.append(_Member(process, queues, self))
        self.started += 1
        return process

    def _wait_for(self, reader: Any, timeout: float) -> bool:
        """Waits for a result. torch would take five seconds to notice some deaths."""
        deadline = time.monotonic() + timeout
        while True:
            own = [member.process for member in _working() if member.crew is self]
            working = {process.sentinel: process for process in own}
            left = max(0, deadline - time.monotonic())
            ready = multiprocessing.connection.wait([reader, *working], left)
            if reader in ready or not ready:
                return bool(ready)
            for sentinel in ready:
                working[sentinel].join(1)  # type: ignore[index]
            if report_deaths():
                return False


def skip_main_module() -> None:
    """Keeps spawned workers from importing a main module that is no file, as in a notebook."""
    main = sys.modules["__main__"]
    if str(getattr(main, "__file__", "")).startswith("<"):
        del main.__file__
