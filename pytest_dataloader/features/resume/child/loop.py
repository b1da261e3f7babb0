"""The training loop of a run that saves a loader's state, or starts from one. Runs in the trainer.

It does what a training script does with a checkpoint. The state is saved right after a step, so
it may alias live objects. It is loaded before `before_epoch` is called for the epoch of the stop.
"""

from __future__ import annotations

import io
import operator
from typing import Any

import torch

from pytest_dataloader.child.taps.reporter import current_reporter
from pytest_dataloader.child.trainer import cell_loader as kept_iterators
from pytest_dataloader.child.trainer.callbacks import Callbacks
from pytest_dataloader.child.trainer.cell_loader import CellLoader
from pytest_dataloader.child.trainer.loop import ProgramRunner, Stages
from pytest_dataloader.child.trainer.pacing import PacedPass, Pacer
from pytest_dataloader.features.resume.messages import (
    Delivered,
    Resume,
    Saved,
    SavePoint,
    SaveStates,
)
from pytest_dataloader.model import changes
from pytest_dataloader.objects import fingerprints, generators, pickles
from pytest_dataloader.objects.exceptions import describe
from pytest_dataloader.objects.loaders import foreign
from pytest_dataloader.objects.loaders.sources import Loader
from pytest_dataloader.protocol.job import Job


@changes.experiment(
    "Under `resume`, extra runs save and load the loader's state. The one that loads it has "
    "another seed, since `seed` would hide a shuffle that is not saved.",
    test="test_a_broken_loader_is_found",
    blind_spot="A loader that needs the first seed only while it is built gets a caveat.",
)
class ResumingLoop:
    def __init__(self, job: Job, pacer: Pacer, loader: Loader, cell_loader: CellLoader) -> None:
        self._pacer, self._loader, self._cell_loader = pacer, loader, cell_loader
        self._outer = loader.outer
        path = cell_loader.info.sampler_with_state
        self._holder = operator.attrgetter(path)(loader.inner) if path else loader.outer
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
            self._callbacks.before_epoch(self._loader.in_loop, self._cell_loader, planned.epoch)
            self._iterate(planned.epoch, done)
            done = 0

    def _prepare(self) -> None:
        kept_iterators.restart_kept_iterators(self._outer, self._cell_loader.loader)
        if isinstance(self._program, Resume):
            if self._program.seed is not None:
                generators.seed_globals(self._program.seed)
            state = self._program.states[self._reporter.setup.rank]
            self._holder.load_state_dict(torch.load(io.BytesIO(state), weights_only=False))

    def _iterate(self, epoch: int, done: int) -> None:
        paced = PacedPass(self._pacer, self._cell_loader, epoch)
        limit = self._reporter.plan.settings.batches
        iterable = foreign.iterable_of(self._outer, self._loader.inner)
        iterator = paced.start(lambda: iter(iterable))
        while done + paced.batches != limit:
            try:
                batch = paced.next(iterator)
            except StopIteration:
                break
            self._tell_of(batch, epoch)
            if (stop := SavePoint(epoch, paced.batches)) in self._stops:
                # A step is slow, so a state that counts what was prefetched has counted all of it.
                self._pacer.wait_for_prefetch()
                self._reporter.emit(self._save(stop))
        cut_short = done + paced.batches == limit
        paced.leave(cut_short)
        del iterator
        paced.end(cut_short)

    def _tell_of(self, batch: Any, epoch: int) -> None:
        record = self._program.record
        rows = fingerprints.rows_of(batch) if record and record.batches else []
        whole = fingerprints.fingerprints_of(batch, "batch")
        self._reporter.emit(Delivered(epoch, whole, tuple(rows)))

    def _save(self, stop: SavePoint) -> Saved:
        try:
            state = self._holder.state_dict()
        except Exception as error:
            return Saved(stop, error=describe(error))
        file = io.BytesIO()
        try:
            torch.save(state, file)
        except Exception as error:
            name = f"{self._cell_loader.info.state_holder}.state_dict()"
            culprits = pickles.find_culprits({name: state}, error)
            return Saved(stop, error=describe(error), culprits=culprits)
        return Saved(stop, file.getvalue(), is_refused=_is_refused(file.getvalue()))


def _is_refused(state: bytes) -> bool:
    """From torch 2.6 the default is to load only tensors and plain values."""
    if torch.__version__ < "2.6":
        return False
    try:
        torch.load(io.BytesIO(state))
    except Exception:
        return True
    return False


class Resuming(ProgramRunner):
    def run(self, stages: Stages) -> None:
        loader = next(stages)[0]
        ResumingLoop(self._job, self._pacer, loader, self._builder.set_up(loader)).run()
