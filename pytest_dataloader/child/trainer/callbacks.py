"""Calls the test's `step` and `before_epoch` in the trainer, and sends back what they give."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable
from typing import Any

from pytest_dataloader.child.taps.reporter import current_reporter
from pytest_dataloader.child.trainer.cell_loader import CellLoader
from pytest_dataloader.compat import torch_internals
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.places import Place
from pytest_dataloader.objects import pickles, snapshot
from pytest_dataloader.objects.graph import type_name
from pytest_dataloader.protocol.job import Job
from pytest_dataloader.protocol.progress import KeptBatch, Phase, StepValue


class CallbackFailed(BaseException):
    """`step` or `before_epoch` raised. That is the test's own failure, and it is reported."""


class Callbacks:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._reporter = current_reporter()
        self._kept = 0

    def step(self, batch: Any) -> None:
        if self._kept < self._job.keep:
            self._kept += 1
            self._send(KeptBatch, batch, "keep cannot bring back a batch")
        if self._job.step:
            self._send(StepValue, self._call(self._job.step, batch), "step returned a value")

    def before_epoch(self, outer: Any, cell_loader: CellLoader, epoch: int) -> None:
        """Also notes what the call changes, where persistent workers could miss that."""
        if not self._job.before_epoch:
            return
        plan = self._reporter.plan
        reverts = plan.experiment.revert
        if not (epoch == 1 and plan.record and (cell_loader.info.persistent or reverts)):
            self._call(self._job.before_epoch, outer, epoch)
            return
        before = snapshot.take(cell_loader.roots, copies=reverts)
        self._call(self._job.before_epoch, outer, epoch)
        after = snapshot.take(cell_loader.roots)
        paths = snapshot.changed(before, after)
        if not paths:
            return
        if reverts:
            snapshot.undo(before, paths)
        place = Place(cell_loader.info.number, epoch)
        self._reporter.emit(snapshot.event(place, before, after, paths))

    def _send(self, kind: type[KeptBatch | StepValue], value: Any, what: str) -> None:
        try:
            data = pickles.dumps(value)
        except Exception as error:
            message = f"{what} ({type_name(value)}) that cannot be pickled: {error}"
            raise UsageError(message) from None
        self._reporter.emit(kind(data))

    def _call(self, callback: Callable[..., Any], *args: Any) -> Any:
        self._reporter.slot.enter(Phase.CALLBACK)
        try:
            return callback(*args)
        except BaseException as error:
            if torch_internals.tells_of_dead_worker(error):
                raise
            self._reporter.report(Phase.CALLBACK, error, pickled=_pickled(error))
            raise CallbackFailed from None


def _pickled(error: BaseException) -> bytes | None:
    """None if the test could not get it back, since some errors fail only to unpickle."""
    with contextlib.suppress(Exception):
        data = pickles.dumps(error)
        pickle.loads(data)
        return data
    return None
