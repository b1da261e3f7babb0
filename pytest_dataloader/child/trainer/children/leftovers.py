"""Lists what is alive when a pass ends: the run's processes, and the threads of the trainer
and its workers.

The trainer calls `report`. What a worker leaves behind is adopted by the reaper, or by the warm
template that forked the worker, so the search starts at those.
"""

from __future__ import annotations

import contextlib
import gc
import threading
import time

import psutil

from pytest_dataloader.child.taps.reporter import current_reporter
from pytest_dataloader.model import changes
from pytest_dataloader.protocol.channel import TRAINER
from pytest_dataloader.protocol.programs import Train
from pytest_dataloader.protocol.progress import Alive, Living
from pytest_dataloader.system import processes

#: After an experiment's last pass, what is only finishing its work gets this long to do so.
_GRACE_SECONDS = 5.0
_POLL_SECONDS = 0.1
#: These are torch's. They end a moment after their queue is closed.
_PASSING_THREADS = ("QueueFeederThread",)

_templates: set[int] = set()
#: How many were alive after the pass before.
_alive_before = 0


def _is_wanted() -> bool:
    plan = current_reporter().plan
    # One epoch cannot tell what is started once from what is started each time.
    has_epochs = isinstance(plan.program, Train) and plan.settings.epochs > 1
    return has_epochs or plan.experiment.trace_starts


def look_beside(warm_worker: int) -> None:
    """Has the search take in the process that forked this one."""
    if _is_wanted():
        with contextlib.suppress(psutil.Error):
            _templates.add(psutil.Process(warm_worker).ppid())


@changes.tap(
    "With several epochs, the processes and threads that are alive are listed after each.",
    test="test_what_does_not_pile_up_is_no_leak",
)
def report() -> None:
    global _alive_before
    if not _is_wanted():
        return
    reporter = current_reporter()
    passes, is_experiment = reporter.plan.replay.passes, reporter.plan.experiment.trace_starts
    if is_experiment:
        # In training the collector comes by sooner or later, and may end what a cycle holds.
        gc.collect()
    living = _living()
    reporter.emit(Alive(reporter.slot.place, living))
    if is_experiment and reporter.slot.epoch == len(passes) - 1:
        if len(living) > _alive_before:
            _wait_for_endings()
        reporter.emit(Alive(reporter.slot.place, _living()))
    _alive_before = len(living)


def _wait_for_endings() -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    while time.monotonic() < deadline:
        current_reporter().slot.ticks += 1
        time.sleep(_POLL_SECONDS)


def _living() -> tuple[Living, ...]:
    threads = [
        Living(True, thread.native_id, thread.name)
        for thread in threading.enumerate()
        if thread.native_id and thread.name not in _PASSING_THREADS
    ]
    return (*_processes(), *threads, *_threads_of_workers())


def _threads_of_workers() -> list[Living]:
    """Only persistent workers are still there."""
    found = []
    for number, slot in current_reporter().channel.active().items():
        with contextlib.suppress(psutil.Error):
            threads = psutil.Process(slot.pid).threads() if number != TRAINER else []
            found += [
                Living(True, each.id, f"a thread of worker {slot.worker}") for each in threads
            ]
    return found


def _processes() -> list[Living]:
    found = []
    for process in processes.of_this_run(*_templates):
        with contextlib.suppress(psutil.Error), process.oneshot():
            if process.status() != psutil.STATUS_ZOMBIE:
                found.append(Living(False, process.pid, process.name()))
    return found
