"""The training loop of a run that saves a loader's state, or starts from one. Runs in the trainer.

It does what a training script does with a checkpoint. The state is pickled right after a step, so
it may alias live objects. It is loaded before `before_epoch` is called for the epoch of the stop.
"""

from __future__ import annotations

import pickle
from typing import Any

from pytest_dataloader.child.taps.reporter import current_reporter
from pytest_dataloader.child.trainer import kept_iterators
from pytest_dataloader.child.trainer.callbacks import Callbacks
from pytest_dataloader.child.trainer.cell_loader import CellLoader
from pytest_dataloader.child.trainer.pacing import PacedPass, Pacer
from pytest_dataloader.objects import fingerprints, generators, pickles
from pytest_dataloader.objects.exceptions import describe
from pytest_dataloader.protocol.job import Job
from pytest_dataloader.protocol.programs import Resume, SaveStates, Stop
from pytest_dataloader.protocol.resuming import Delivered, Saved


class ResumingLoop:
    def __init__(self, job: Job, pacer: Pacer, outer: Any, cell_loader: CellLoader) -> None:
        self._pacer, self._outer, self._cell_loader = pacer, outer, cell_loader
        self._callbacks = Callbacks(job)
        self._reporter = current_reporter()
        self._program = self._reporter.plan.replay
        self._stops = self._program.stops if isinstance(self._program, SaveStates) else ()

    def run(self) -> None:
        # The loader may start its workers here, and they must be the cell's.
        opening = PacedPass(self._pacer, self._cell_loader, self._program.passes[0].epoch)
        opening.start(self._prepare)
        opening.drop()
        done = self._program.done if isinstance(self._program, Resume) else 0
        for planned in self._program.passes:
            self._callbacks.before_epoch(self._outer, self._cell_loader, planned.epoch)
            self._iterate(planned.epoch, done)
            done = 0

    def _prepare(self) -> None:
        kept_iterators.restart(self._outer, self._cell_loader.loader)
        if isinstance(self._program, Resume):
            if self._program.seed is not None:
                generators.seed_globals(self._program.seed)
            state = self._program.states[self._reporter.setup.rank]
            self._outer.load_state_dict(pickle.loads(state))

    def _iterate(self, epoch: int, done: int) -> None:
        paced = PacedPass(self._pacer, self._cell_loader, epoch)
        limit = self._reporter.plan.settings.batches
        iterator = paced.start(lambda: iter(self._outer))
        while done + paced.batches != limit:
            try:
                batch = paced.next(iterator)
            except StopIteration:
                break
            self._tell_of(batch, epoch)
            if (stop := Stop(epoch, paced.batches)) in self._stops:
                # A step is slow, so a state that counts what was prefetched has counted all of it.
                self._pacer.wait_for_prefetch()
                self._reporter.emit(self._save(stop))
        del iterator
        paced.end(cut_short=done + paced.batches == limit)

    def _tell_of(self, batch: Any, epoch: int) -> None:
        record = self._program.record
        rows = fingerprints.rows_of(batch) if record and record.batches else []
        whole = fingerprints.fingerprints_of(batch, "batch")
        self._reporter.emit(Delivered(epoch, whole, tuple(rows)))

    def _save(self, stop: Stop) -> Saved:
        try:
            state = self._outer.state_dict()
        except Exception as error:
            return Saved(stop, error=describe(error))
        try:
            return Saved(stop, pickle.dumps(state))
        except Exception as error:
            culprits = pickles.find_culprits({"loader.state_dict()": state}, error)
            return Saved(stop, error=describe(error), culprits=culprits)
