"""The training loop that the trainer plays for a source, with taps and a slow step.

It must treat the loader as `for batch in loader` does. The referee has its own copy of this loop,
so that a mistake here shows as a disagreement.
"""

from __future__ import annotations

import collections
import gc
import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from torch.utils.data import DataLoader

from pytest_dataloader.child.taps.reporter import current_reporter
from pytest_dataloader.child.trainer import cell_loader as kept_iterators
from pytest_dataloader.child.trainer import experiments
from pytest_dataloader.child.trainer.building import Builder
from pytest_dataloader.child.trainer.callbacks import Callbacks
from pytest_dataloader.child.trainer.cell_loader import CellLoader
from pytest_dataloader.child.trainer.children import workers
from pytest_dataloader.child.trainer.experiments import Rereading
from pytest_dataloader.child.trainer.pacing import PacedPass, Pacer
from pytest_dataloader.compat import torch_internals
from pytest_dataloader.objects import generators, snapshot
from pytest_dataloader.objects.loaders import foreign, sources
from pytest_dataloader.protocol.job import Job
from pytest_dataloader.protocol.programs import Pass, Train
from pytest_dataloader.protocol.progress import Phase

#: A slow record is read fewer times than an experiment asks for.
_REPEATING_SECONDS = 2.0
#: The groups of loaders that live together. Each is built when it is asked for.
Stages = Iterator[list[sources.Loader]]


@dataclass
class _Running:
    """A loader, and the batches of it that the loop still holds."""

    loader: sources.Loader
    cell_loader: CellLoader
    held: collections.deque[Any] = field(default_factory=collections.deque)

    @property
    def outer(self) -> Any:
        return self.loader.outer


class ProgramRunner:
    """Carries out a program. The trainer calls `build`, and gives the loaders to `run`.

    A script builds its own loaders, so for one of those only `run` is called.
    """

    def __init__(self, job: Job, pacer: Pacer, built_in_test: bool) -> None:
        self._job, self._pacer = job, pacer
        self._reporter = current_reporter()
        self._builder = Builder(job, pacer, built_in_test)

    @classmethod
    def before_import(cls) -> None:
        """Is called before a command's target is imported."""

    def build(self) -> Stages:
        return self._builder.stages()

    def run(self, stages: Stages) -> None:
        raise NotImplementedError


class Loop(ProgramRunner):
    """Iterates the loaders, as the plan's passes and experiment say."""

    def __init__(self, job: Job, pacer: Pacer, built_in_test: bool) -> None:
        super().__init__(job, pacer, built_in_test)
        self._callbacks = Callbacks(job)
        self._settings = self._reporter.plan.settings
        self._experiment = self._reporter.plan.experiment
        #: Empty, unless an extra run asks for passes of its own.
        self._replayed = self._reporter.plan.replay.passes

    def run(self, stages: Stages) -> None:
        if reduction := self._job.reduced_to:
            loader = next(stages)[0]
            outer, inner = reduction.apply_to(loader.outer, loader.inner)
            stages = iter([[replace(loader, outer=outer, inner=inner)]])
        loaders = []
        for stage in stages:
            loaders += stage
            self._run_stage([_Running(each, self._builder.set_up(each)) for each in stage])
        if isinstance(self._reporter.plan.program, Train):
            self._reporter.report_memory()
        self._reporter.slot.enter(Phase.LOOP)
        for each in loaders:
            # Letting go of the iterator shuts persistent workers down.
            torch_internals.take_live_iterator(each.inner)
        workers.report_bad_exits()
        for each in loaders:
            if not sources.asks_for_length(each.inner):
                self._builder.report_length(each)

    def _run_stage(self, stage: list[_Running]) -> None:
        """The loaders of a stage take turns, so each has its prefetch full while another runs."""
        passes = self._replayed or (Pass(epoch) for epoch in range(self._settings.epochs))
        last_epoch = None
        rereading = Rereading(stage[0].cell_loader.roots)
        for number, planned in enumerate(passes):
            for running in stage:
                if planned.order is not None:
                    running.cell_loader.restore_sampler()
                if planned.epoch != last_epoch:
                    given = running.loader.in_loop
                    self._callbacks.before_epoch(given, running.cell_loader, planned.epoch)
                if self._reporter.plan.experiment.sets_epoch:
                    running.cell_loader.loader.dataset.set_epoch(planned.epoch)
                if planned.epoch == 1 and self._experiment.assign:
                    snapshot.assign(running.cell_loader.roots, self._experiment.assign)
                if planned.order is not None:
                    running.cell_loader.replay(planned.order)
            last_epoch = planned.epoch
            if planned.seed is not None:
                generators.seed_globals(planned.seed)
            rereading.rewind(planned.seed)
            rereading.report_stores()
            if self._experiment.surveys:
                experiments.report_inherited(stage[0].cell_loader.roots)
                continue
            if self._experiment.collects_first:
                gc.collect()
            if self._experiment.find_last is not None:
                experiments.report_last(stage[0].cell_loader.loader, self._experiment.find_last)
                continue
            if self._experiment.ask_length or self._experiment.count_requests:
                for running in stage:
                    experiments.report_counts(running.outer, running.cell_loader.loader)
                continue
            if self._experiment.repeats:
                self._repeat(stage[0], number)
                continue
            turns = [self._iterate(running, number) for running in stage]
            for _ in itertools.zip_longest(*turns):
                pass
        rereading.report_stores()

    def _repeat(self, running: _Running, epoch: int) -> None:
        errors, deadline = [], time.monotonic() + _REPEATING_SECONDS
        for _ in range(self._experiment.repeats):
            try:
                collections.deque(self._iterate(running, epoch), maxlen=0)
            except Exception as error:
                errors.append(error)
            if time.monotonic() > deadline:
                break
        if errors:
            raise errors[0]

    def _iterate(self, running: _Running, epoch: int) -> Iterator[None]:
        """One pass, which pauses after its start and after each batch."""
        paced = PacedPass(self._pacer, running.cell_loader, epoch)
        limit = self._limit_for(running)
        iterator = paced.start(lambda: self._start(running, epoch))
        # Every loader of the stage starts before any is read, as under zip(). A forked worker keeps
        # alive each batch that the trainer held at the fork, and how many that is would vary.
        yield
        while paced.batches != limit:
            try:
                running.held.append(paced.next(iterator))
            except StopIteration:
                break
            self._callbacks.step(running.held[-1])
            # `for batch in loader` lets go of the old batch only after torch has ordered another.
            # A worker may be quicker than that, so the old one stays until the prefetch is full.
            paced.hold()
            if len(running.held) == self._settings.held:
                running.held.popleft()
            yield
        cut_short = paced.batches == limit
        if cut_short:
            # A crash in a batch that was only prefetched is then seen always, not by chance.
            self._pacer.wait_for_prefetch()
        paced.leave(cut_short)
        del iterator
        paced.end(cut_short)

    def _limit_for(self, running: _Running) -> int | None:
        limit, cell_loader = self._settings.batches, running.cell_loader
        length_holds = running.outer is cell_loader.loader and not self._replayed
        if limit and length_holds and cell_loader.info.length == limit:
            # One more is asked for, so that the end is seen and the run is not called cut short.
            return limit + 1
        return limit

    def _start(self, running: _Running, epoch: int) -> Any:
        cell_loader, inner = running.cell_loader, running.loader.inner
        if cell_loader.info.is_endless and cell_loader.is_replaying:
            # Its own `__iter__` would ask for a whole epoch, and the given order has an end.
            return DataLoader.__iter__(inner)
        predates_the_cell = epoch == 0 and not self._builder.has_started(cell_loader)
        if predates_the_cell or (self._replayed and not cell_loader.info.is_endless):
            kept_iterators.restart_kept_iterators(running.outer, inner)
        return iter(foreign.iterable_of(running.outer, inner))
