"""Taps the processes that torch starts as a loader's workers. Runs in the trainer.

The loader, its multiprocessing context and the processes stay torch's own: a worker is known by
the call that starts it. Seeing each process and queue tells which workers really started, when
their prefetch is full, and how one died. What runs in the worker is in `child.worker`.
"""

from __future__ import annotations

import functools
import multiprocessing.connection
import multiprocessing.spawn
import pickle
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pytest_dataloader.child import worker
from pytest_dataloader.child.taps import queues
from pytest_dataloader.child.taps.reporter import current_reporter
from pytest_dataloader.child.trainer.children import workers
from pytest_dataloader.compat import child_processes, patches, torch_internals
from pytest_dataloader.model import changes
from pytest_dataloader.model.places import Place
from pytest_dataloader.model.platforms import CAN_FORK
from pytest_dataloader.objects.loaders import sources
from pytest_dataloader.objects.pickles import find_culprits
from pytest_dataloader.objects.side_table import SideTable
from pytest_dataloader.protocol import descendants
from pytest_dataloader.protocol.channel import SLOTS
from pytest_dataloader.protocol.faults import DeathRaised
from pytest_dataloader.protocol.progress import Phase, WaitedForExit
from pytest_dataloader.protocol.setup import ProcessSetup

if CAN_FORK:
    from pytest_dataloader.child.trainer.children import warm_spawn

#: A wait for a worker's exit is told of if it takes longer, and shows progress this often.
_LONG_WAIT = 0.25
#: Deaths are looked for this often, since a worker's own child can keep its sentinel open.
_LOOK = 0.1

#: The search path comes first, so that this copy of the plugin is imported and not one in the
#: working folder. Freezing torch's modules spares the collector a walk over them. No reporter
#: exists if torch's import fails, so Windows' error number is told as the exit code.
_BOOT = """
import gc, os, pickle, sys
sys.path[:] = folders
try:
    import torch
    if marker is None:
        gc.freeze()
    from pytest_dataloader.child.worker import boot
    boot(pickle.loads(setup))
except Exception as error:
    if marker is None and getattr(error, "winerror", None):
        sys.excepthook(*sys.exc_info())
        sys.exit(error.winerror)
    if marker is None:
        raise
    try:
        os.rename(*marker)
    except OSError:
        pass
"""

_groups: SideTable[WorkerGroup] = SideTable()
#: The group of each foreign loader that is in an epoch, and the loader, by its number.
reading: dict[int, tuple[WorkerGroup, Any]] = {}


class _Boot:
    """Starts the reporter of a worker that is a new interpreter, as it is unpickled there.

    It needs nothing of ours to be unpickled, so a watched job's worker runs even if that fails.
    """

    def __init__(self, setup: ProcessSetup, folders: list[str]) -> None:
        marker = None
        if setup.plan.only_watches:
            marker = descendants.marker_paths(setup.folder, "a worker could not load the taps")
        folders = [str(folder) for folder in folders]
        self._variables = {"folders": folders, "setup": pickle.dumps(setup), "marker": marker}

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (_BOOT, self._variables)


@changes.tap(
    "`Process.start` tells of each worker, whose queues then count their messages and whose "
    "`worker_init_fn` reports errors whole. The loader keeps its own attributes.",
    test="test_callbacks_see_the_loaders_own_attributes",
)
class WorkerGroup:
    """One loader's workers."""

    def __init__(self, loader: Any, number: int) -> None:
        _install()
        _groups.put(loader, self)
        self.reporter = current_reporter()
        self._number, self._epoch = number, 0
        self.started = 0

    def begin_epoch(self, loader: Any, epoch: int) -> str | None:
        """Settles the start method at the moment when torch would, and returns it."""
        workers.report_bad_exits()
        self._epoch = epoch
        return _start_method(loader)

    def end_epoch(self) -> None:
        """torch ends its own workers, and tells of each."""

    def start(self, real: Callable[[Any], None], process: Any, loader: Any, init: Any) -> None:
        setup = self._claim_slot(_start_method(loader), self.started % loader.num_workers)
        slot = self.reporter.slot
        outer = Phase(slot.phase)
        slot.enter(Phase.START)
        try:
            self._start_as(setup, real, process, loader, init)
        except Exception as error:
            # Pickling again runs the user's code, and a watched job may catch the error and go on.
            self._report_failure(loader, error, may_pickle=not self.reporter.plan.only_watches)
            raise
        finally:
            slot.enter(outer)

    def _start_as(
        self, setup: ProcessSetup, real: Callable[[Any], None], process: Any, loader: Any, init: Any
    ) -> None:
        reporter, method = self.reporter, setup.start
        self._add_worker(process, setup.slot)
        boot = _Boot(setup, sys.path) if method not in worker.PREPARED else None
        added: dict[str, Any] = {worker.ASSIGNMENT: worker.assignment(process, setup, init, boot)}
        is_warm = method == "spawn" and reporter.plan.warm
        if is_warm and (launcher := warm_spawn.launcher_for(loader, setup.place)):
            added["_Popen"] = launcher

        def with_boot(real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            data = real(*args, **kwargs)
            # Another thread may start a process of its own meanwhile.
            if data["name"] == process.name:
                data["dataloader"] = _Boot(setup, data["sys_path"])
            return data

        vars(process).update(added)
        try:
            with patches.wrap(multiprocessing.spawn, "get_preparation_data", with_boot):
                real(process)
        except Exception:
            workers.known.pop()
            raise
        finally:
            for name in added:
                vars(process).pop(name, None)
        reporter.channel.slot(setup.slot).pid = process.pid

    def _claim_slot(self, method: str, worker_id: int) -> ProcessSetup:
        workers.report_bad_exits()
        taken = {each.slot_number for each in workers.known}
        number = next(number for number in range(1, SLOTS) if number not in taken)
        place = Place(self._number, self._epoch, 0, worker_id)
        slot = self.reporter.channel.claim(number)
        slot.loader, slot.epoch, slot.worker = place.loader, place.epoch, place.worker
        slot.is_fork = method == "fork"
        return replace(self.reporter.setup, slot=number, place=place, start=method)

    def _add_worker(self, process: Any, slot_number: int) -> None:
        own_queues = queues.queues_of(process)
        # Noticing a death sooner than torch would change the error that a watched job sees.
        wait_for = None if self.reporter.plan.only_watches else self._wait_for
        for queue in own_queues:
            queues.tap_in_trainer(queue, wait_for)
        held = [weakref.ref(queue) for queue in own_queues]
        workers.known.append(workers.Worker(process, slot_number, held, self._number))
        self.started += 1

    def _report_failure(self, loader: Any, error: Exception, may_pickle: bool) -> None:
        was_pickled = may_pickle and _start_method(loader) != "fork"
        culprits = find_culprits(sources.parts_of(loader), error) if was_pickled else ()
        self.reporter.report(Phase.START, error, culprits=culprits)

    def _wait_for(self, reader: Any, timeout: float) -> bool:
        """Waits for a result. torch would take five seconds to notice some deaths."""
        deadline = time.monotonic() + timeout
        while True:
            own = [each.process for each in workers.working() if each.loader == self._number]
            by_sentinel = {process.sentinel: process for process in own}
            left = max(0, deadline - time.monotonic())
            ready = multiprocessing.connection.wait([reader, *by_sentinel], min(left, _LOOK))
            if reader in ready:
                return True
            for sentinel in ready:
                by_sentinel[sentinel].join(1)
            has_death = any(process.exitcode is not None for process in own)
            if (has_death and workers.report_deaths()) or time.monotonic() >= deadline:
                return False


def explain_failed_start(error: BaseException) -> None:
    """Names what could not be pickled for a worker, if that has ended a watched job."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code is WorkerGroup.start.__code__ and isinstance(error, Exception):
            frame.f_locals["self"]._report_failure(frame.f_locals["loader"], error, may_pickle=True)


def _start_method(loader: Any) -> str:
    return str((loader.multiprocessing_context or multiprocessing).get_start_method())


@functools.cache
def _install() -> None:
    worker.install()
    hooks = {"start": _start, "join": _join, "terminate": _terminate, "kill": _terminate}
    for name, around in hooks.items():
        patches.wrap(child_processes.PROCESS, name, around)


def _start(real: Callable[..., Any], /, self: Any) -> Any:
    loader, init = torch_internals.starter_of(child_processes.arguments_of(self))
    group = _groups.get(loader)
    if not group and reading:
        slot = current_reporter().slot
        is_step = (
            threading.current_thread() is threading.main_thread() and slot.phase != Phase.FETCH
        )
        if not is_step and current_reporter().is_of_this_process:
            group, loader = reading.get(slot.loader, (None, None))
    # A fork has its parent's groups, and no part in them.
    if group is None or group.reporter is not current_reporter():
        return real(self)
    return group.start(real, self, loader, init)


@changes.tap(
    "torch's wait for a worker's exit is timed, and does not count toward `stall`.",
    test="test_a_thread_is_named_and_the_fix_works",
)
def _join(real: Callable[..., Any], /, self: Any, timeout: float | None = None) -> Any:
    """torch waits here for a worker to leave. That wait has an end, so it is no hang."""
    known = workers.find(self)
    if timeout is None or known is None:
        return real(self, timeout)
    process = known.process
    reporter, began = current_reporter(), time.monotonic()
    try:
        real(process, min(timeout, _LONG_WAIT))
        if process.exitcode is not None:
            return None
        while process.exitcode is None and (left := began + timeout - time.monotonic()) > 0:
            reporter.slot.ticks += 1
            real(process, min(left, _LONG_WAIT))
    except RuntimeError:
        # torch's SIGCHLD handler raised. After a cut that is in a finalizer, and so is lost.
        reporter.emit(DeathRaised())
        raise
    seconds = time.monotonic() - began
    return reporter.emit(WaitedForExit(known.slot.place, seconds, process.exitcode is None))


def _terminate(real: Callable[..., Any], /, self: Any) -> Any:
    if (known := workers.find(self)) and self.is_alive():
        known.slot.dismissed = True
    return real(self)


def skip_main_module() -> None:
    """Keeps spawned workers from importing a main module that is no file, as in a notebook."""
    main = sys.modules["__main__"]
    if str(getattr(main, "__file__", "")).startswith("<"):
        del main.__file__
