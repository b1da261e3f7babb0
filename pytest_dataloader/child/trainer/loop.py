"""The training loop that the trainer plays."""

from __future__ import annotations

import collections
import contextlib
import itertools
import pickle
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from pytest_dataloader.child.taps.reporter import current_reporter
from pytest_dataloader.child.trainer import pacing, workers
from pytest_dataloader.child.trainer.cell_loader import CellLoader
from pytest_dataloader.compat import loader_hooks, loader_options, torch_internals
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.places import Place
from pytest_dataloader.objects import builders, generators, holdings, pickles, snapshot, sources
from pytest_dataloader.objects.graph import type_name
from pytest_dataloader.protocol.job import Job
from pytest_dataloader.protocol.plan import Pass as PlannedPass
from pytest_dataloader.protocol.progress import Note, Phase
from pytest_dataloader.protocol.samples import Attributes


class CallbackFailed(BaseException):
    """`step` or `before_epoch` raised. That is the test's own failure, and it is reported."""


class Loop:
    def __init__(self, job: Job, pacer: pacing.Pacer, built_in_test: bool) -> None:
        self._job, self._pacer, self._built_in_test = job, pacer, built_in_test
        self._reporter = current_reporter()
        self._plan = self._reporter.plan
        self._kept = 0
        #: A loader's place in this list is its number.
        self._numbered: list[Any] = []
        self._started_early: dict[int, CellLoader] = {}

    def build(self) -> list[sources.Loader]:
        with loader_hooks.hooked("__iter__", self._start_early):
            return sources.build(self._job)

    def _number_of(self, loader: Any) -> int:
        if not any(loader is each for each in self._numbered):
            self._numbered.append(loader)
        return next(number for number, each in enumerate(self._numbered) if each is loader)

    def _start_early(self, loader: Any, iterate: Callable[[], Any]) -> Any:
        """Some loaders start their workers once, as they are built. Those must be the cell's."""
        is_ours = self._reporter is current_reporter() and self._reporter.slot.phase == Phase.SOURCE
        if not (is_ours and sources.is_loader(loader) and builders.starts_early(loader)):
            return iterate()
        job, number = self._job, self._number_of(loader)
        if self._plan.passes or job.adapt or job.visit or job.focus is not None:
            # An extra run starts the loader again in its own way.
            with loader_options.in_process_for_now(loader):
                return iterate()
        if number not in self._started_early:
            self._started_early[number] = CellLoader(loader, number)
        this = pacing.Pass(self._pacer, self._started_early[number], 0)
        iterator = this.start(iterate)
        this.drop()
        self._reporter.slot.enter(Phase.SOURCE)
        return iterator

    def run(self, loaders: list[sources.Loader]) -> None:
        job = self._job
        numbers = [self._number_of(each.inner) for each in loaders]
        if job.focus is not None:
            loaders = [loaders[numbers.index(job.focus)]]
        if job.adapt:
            outer, inner = job.adapt(loaders[0].outer, loaders[0].inner)
            loaders = [replace(loaders[0], outer=outer, inner=inner)]
        if job.visit:
            self._reporter.emit(Note("answer", job.visit(loaders[0])))
            return
        for stage in sources.stages(loaders):
            self._run_stage(stage)
        if self._plan.measure_memory:
            self._reporter.report_memory()
        self._reporter.slot.enter(Phase.LOOP)
        for each in loaders:
            torch_internals.take_live_iterator(each.inner)
        workers.report_bad_exits()

    def _cell_loader_of(self, loader: sources.Loader) -> CellLoader:
        number = self._number_of(loader.inner)
        cell_loader = self._started_early.get(number) or CellLoader(loader.inner, number)
        cell_loader.info = replace(cell_loader.info, label=loader.label, stage=loader.stage)
        if self._plan.memory_limit and self._built_in_test:
            held = sum(each.bytes for each in holdings.holdings(cell_loader.roots))
            cell_loader.info = replace(cell_loader.info, inherited_bytes=held)
        self._reporter.emit(cell_loader.info)
        if workers := self._plan.experiment.pretend_workers:
            cell_loader.pretend_to_be_worker(workers)
        return cell_loader

    def _run_stage(self, stage: list[sources.Loader]) -> None:
        """The loaders of a stage take turns, so each has its prefetch full while another runs."""
        plan = self._plan
        cell_loaders = [self._cell_loader_of(each) for each in stage]
        held: list[collections.deque[Any]] = [collections.deque() for _ in stage]
        passes = plan.passes or (PlannedPass(epoch) for epoch in range(plan.settings.epochs))
        epoch = None
        for number, planned in enumerate(passes):
            turns = []
            for loader, cell_loader, batches in zip(stage, cell_loaders, held, strict=True):
                if planned.epoch != epoch:
                    self._before_epoch(loader.outer, cell_loader, planned.epoch)
                if planned.order is not None:
                    cell_loader.replay(planned.order)
                this = pacing.Pass(self._pacer, cell_loader, number)
                turns.append(self._iterate(loader.outer, this, batches))
            epoch = planned.epoch
            if planned.seed is not None:
                generators.seed_globals(planned.seed)
            for _ in itertools.zip_longest(*turns):
                pass

    def _iterate(
        self, outer: Any, this: pacing.Pass, held: collections.deque[Any]
    ) -> Iterator[None]:
        """Pauses after each batch."""
        settings, cell_loader = self._plan.settings, this.cell_loader
        limit = settings.batches
        whole = outer is cell_loader.loader and not self._plan.passes
        if limit and whole and cell_loader.info.length == limit:
            limit += 1  # so that the end is seen

        def start() -> Any:
            is_first = not this.epoch and cell_loader.info.number not in self._started_early
            if is_first or self._plan.passes:
                cell_loader.restart_kept_iterators()
            return iter(outer)

        iterator = this.start(start)
        # Every loader of the stage starts before any is read, as under zip(). A forked worker keeps
        # alive each batch that the trainer held at the fork, and how many that is would vary.
        yield
        while this.batches != limit:
            try:
                held.append(this.next(iterator))
            except StopIteration:
                break
            self._use(held[-1])
            # `for batch in loader` lets go of the old batch only after torch has ordered another.
            # A worker may be quicker than that, so the old one stays until the prefetch is full.
            this.hold()
            if len(held) == settings.held:
                held.popleft()
            yield
        else:
            # A crash in a batch that was only prefetched is then seen always, not by chance.
            self._pacer.wait_for_prefetch()
        del iterator
        this.end(cut_short=this.batches == limit)

    def _use(self, batch: Any) -> None:
        if self._kept < self._job.keep:
            self._kept += 1
            self._send("kept", batch, "keep cannot bring back a batch")
        if self._job.step:
            self._send("steps", self._call(self._job.step, batch), "step returned a value")

    def _send(self, kind: str, value: Any, what: str) -> None:
        try:
            data = pickles.dumps(value)
        except Exception as error:
            raise UsageError(
                f"{what} ({type_name(value)}) that cannot be pickled: {error}"
            ) from None
        self._reporter.emit(Note(kind, data))

    def _call(self, callback: Callable[..., Any], *args: Any) -> Any:
        self._reporter.slot.enter(Phase.CALLBACK)
        try:
            return callback(*args)
        except BaseException as error:
            data = None
            with contextlib.suppress(Exception):
                pickle.loads(candidate := pickles.dumps(error))
                data = candidate
            self._reporter.report(Phase.CALLBACK, error, pickled=data)
            raise CallbackFailed from None

    def _before_epoch(self, outer: Any, cell_loader: CellLoader, epoch: int) -> None:
        if not self._job.before_epoch:
            return
        plan, roots = self._plan, cell_loader.roots
        revert = plan.experiment.revert
        watched = epoch == 1 and plan.record and (cell_loader.info.persistent or revert)
        before = snapshot.take(roots, copies=revert) if watched else {}
        self._call(self._job.before_epoch, outer, epoch)
        after = snapshot.take(roots) if watched else {}
        if paths := snapshot.changed(before, after):
            if revert:
                snapshot.undo(before, paths)
            digests = {path: after[path].digest for path in paths}
            shown = {path: f"{before[path].shown} -> {after[path].shown}" for path in paths}
            shareable = snapshot.shareable(before, after, paths)
            self._reporter.emit(
                Attributes(Place(cell_loader.info.number, epoch), digests, shown, shareable)
            )
