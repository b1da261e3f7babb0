"""Taps the processes that a loader which is not torch's starts for itself. Runs in the trainer."""

from __future__ import annotations

import multiprocessing
import threading
import traceback
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from pytest_dataloader.child.taps.reporter import current_reporter
from pytest_dataloader.child.trainer.children import workers
from pytest_dataloader.child.trainer.children.worker_processes import WorkerGroup, reading
from pytest_dataloader.compat import child_processes
from pytest_dataloader.model import changes
from pytest_dataloader.objects.graph import is_a
from pytest_dataloader.objects.pickles import find_culprits
from pytest_dataloader.protocol.descendants import RUN
from pytest_dataloader.protocol.progress import Phase
from pytest_dataloader.system import environment


@changes.tap(
    "The processes that a loader of another kind starts in an epoch join the run as its workers.",
    test="test_a_black_boxs_processes_are_followed",
    blind_spot="Those that its constructor starts, or that multiprocessing does not, are not seen.",
)
class ForeignGroup(WorkerGroup):
    """The processes of a loader that is not torch's. It may start them from any thread."""

    def __init__(self, loader: Any, number: int, note_start: Callable[[str], None]) -> None:
        super().__init__(loader, number)
        self._note_start = note_start
        self._starting = threading.Lock()
        self._excused: list[workers.Worker] = []

    def begin_epoch(self, loader: Any, epoch: int) -> str | None:
        self._epoch = epoch
        reading[self._number] = self, loader
        for each in self._excused:
            each.slot.dismissed = each.process.exitcode is not None
        workers.report_bad_exits()
        unknown = [each for each in child_processes.own_children() if not workers.find(each)]
        return _method_of(unknown[0]) if unknown else None

    def end_epoch(self) -> None:
        """A loader may end its processes in any way, once it has given its batches."""
        if not reading.pop(self._number, None):
            # The epoch has been ended already, and those excused then must not be forgotten.
            return
        self._excused = [each for each in workers.working() if each.loader == self._number]
        for each in self._excused:
            each.slot.dismissed = True

    def start(self, real: Callable[[Any], None], process: Any, loader: Any, init: Any) -> None:
        with self._starting:
            method = _method_of(process)
            self._note_start(method)
            own = {each.slot.worker for each in workers.working() if each.loader == self._number}
            setup = self._claim_slot(method, min(set(range(len(own) + 1)) - own))
            slot = self.reporter.channel.slot(setup.slot)
            # Nothing tells which batch it works on, so its faults go before those of the loop.
            slot.fetch = -1
            # It may iterate a part of the loader, and is no trainer of the script for that.
            in_script = environment.changed(RUN, "") if setup.in_script else nullcontext()
            try:
                with in_script:
                    self._start_as(replace(setup, is_foreign=True), real, process, loader, None)
            except Exception as error:
                # Pickling again runs the user's code, and a watched job may catch the error.
                if not setup.plan.only_watches:
                    report_unsent(process, error, {"loader": loader.source})
                raise

    def _add_worker(self, process: Any, slot_number: int) -> None:
        workers.known.append(workers.Worker(process, slot_number, [], self._number, True))


def _method_of(process: Any) -> str:
    return child_processes.start_method_of(process) or multiprocessing.get_start_method()


def report_unsent(process: Any, error: Exception, roots: Mapping[str, Any]) -> None:
    """Names what could not be pickled for a process that is no worker of torch's."""
    if _method_of(process) != "fork":
        # The same objects have better names where the loader itself holds them.
        named = {(each.type, each.message): each for each in reversed(find_culprits(roots, error))}
        sent = find_culprits(child_processes.parts_of(process), error)
        culprits = tuple(named.get((each.type, each.message), each) for each in sent)
        if culprits:
            current_reporter().report(Phase.START, error, culprits=culprits)


def explain_failed_source(error: BaseException) -> None:
    """A source may start processes of its own, before there is a loader to follow."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code is WorkerGroup.start.__code__:
            return
        process = frame.f_locals.get("self") if frame.f_code.co_name == "start" else None
        if is_a(process, child_processes.PROCESS) and isinstance(error, Exception):
            return report_unsent(process, error, {})
