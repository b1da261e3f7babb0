"""Calls the source, numbers its loaders, and sets each up for the cell. Runs in the trainer.

A loader's number must be the same in every run of a job, since an extra run asks for one by it.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from pytest_dataloader.child.taps.reporter import current_reporter
from pytest_dataloader.child.trainer import cell_loader as kept_iterators
from pytest_dataloader.child.trainer import experiments
from pytest_dataloader.child.trainer.cell_loader import CellLoader
from pytest_dataloader.child.trainer.following import Follower, HeldLoaders
from pytest_dataloader.child.trainer.pacing import PacedPass, Pacer
from pytest_dataloader.compat import loader_hooks
from pytest_dataloader.model import changes
from pytest_dataloader.objects.holdings import holdings
from pytest_dataloader.objects.loaders import builders, held, samplers, sources, unpacking
from pytest_dataloader.objects.loaders.sources import Loader
from pytest_dataloader.protocol.job import Job
from pytest_dataloader.protocol.programs import Train
from pytest_dataloader.protocol.progress import (
    MOST_HELD,
    DatasetLength,
    NotOfTheSource,
    Phase,
    host_of,
)


def _started(iterator: Any) -> Any:
    return iterator.started() if type(iterator) is held.LateIterator else iterator


@changes.condition(
    "A loader that the source iterates while it is built gets the cell's workers too.",
    test="workers_started_by_the_constructor",
)
class Builder:
    def __init__(self, job: Job, pacer: Pacer, built_in_test: bool) -> None:
        self._job, self._pacer, self._built_in_test = job, pacer, built_in_test
        self._reporter = current_reporter()
        self._plan = self._reporter.plan
        #: A loader's place in this list is its number.
        self._numbered: list[Any] = []
        #: The loaders that the source has iterated while the present stage was built.
        self._started_by_source: list[Any] = []
        self._started_early: dict[int, CellLoader] = {}
        self._is_starting = False
        #: The iterators that the source has made, which start when they are first read.
        self._late: weakref.WeakSet[held.LateIterator] = weakref.WeakSet()
        #: Keeps the hooks of the hosts' followers, for as long as the trainer lives.
        self._following = contextlib.ExitStack()

    def stages(self) -> Iterator[list[Loader]]:
        """Builds each stage when it is asked for. With `only_loader`, gives just that one."""
        stages = unpacking.stages(self._job, self._plan.settings, self._started_by_source)
        wanted = self._job.only_loader
        while stage := self._next_stage(stages):
            numbers = [self._number_of(each.inner) for each in stage]
            self._let_go_of_others(numbers)
            if wanted is None:
                yield stage
            elif wanted in numbers:
                yield [stage[numbers.index(wanted)]]
                return
            elif (host := host_of(wanted)) in numbers:
                loader = HeldLoaders(stage[numbers.index(host)]).take_out(wanted % MOST_HELD)
                yield from [[loader]] if loader else []
                return

    def _next_stage(self, stages: Iterator[list[Loader]]) -> list[Loader] | None:
        self._reporter.slot.enter(Phase.SOURCE)
        with loader_hooks.hooked("__iter__", self._start_early):
            stage = next(stages, None)
        self._settle_late_iterators(stage or [])
        return stage

    def _settle_late_iterators(self, stage: list[Loader]) -> None:
        """Those of a host are left to its follower. Any other is made as the source asked."""
        late, self._late = list(self._late), weakref.WeakSet()
        for loader in stage if late else ():
            if not loader.holder:
                held.replace_iterators({"loader": loader.outer}, _started)
        has_host = any(loader.holder for loader in stage)
        for each in late:
            if has_host and not any(each.loader is loader.inner for loader in stage):
                kept_iterators.retire(each.real)
                each.real, each.start = None, functools.partial(iter, each.loader)
            else:
                each.started()

    def _let_go_of_others(self, numbers: list[int]) -> None:
        """A loader that the source used and did not keep must end, with its workers."""
        for loader in self._started_by_source:
            if (number := self._number_of(loader)) not in numbers:
                self._reporter.emit(NotOfTheSource(number))
                self._numbered[number] = None
                self._started_early.pop(number, None)
        self._started_by_source.clear()

    def _number_of(self, loader: Any) -> int:
        for number, known in enumerate(self._numbered):
            if known is loader:
                return number
        self._numbered.append(loader)
        return len(self._numbered) - 1

    def _start_early(self, loader: Any, iterate: Callable[[], Any]) -> Any:
        """Some loaders start their workers once, before the loop. Those must be the cell's."""
        in_trainer = self._reporter is current_reporter()
        in_source = in_trainer and self._reporter.slot.phase == Phase.SOURCE
        if not (in_source and sources.is_loader(loader)) or self._is_starting:
            return iterate()
        start = iterate
        if builders.starts_early(loader):
            self._number_of(loader)
            if not any(loader is each for each in self._started_by_source):
                self._started_by_source.append(loader)
            start = functools.partial(self._start_as_the_cells, loader, iterate)
        if builders.is_being_built(loader) or loader.persistent_workers:
            return start()
        # Only when the source has returned is it known whether a host keeps this for the loop.
        late = held.LateIterator(loader, functools.partial(self._starting, start))
        self._late.add(late)
        return late

    def _starting(self, start: Callable[[], Any]) -> Any:
        """A subclass's `__iter__` may call its base's, which is hooked too."""
        self._is_starting = True
        try:
            return start()
        finally:
            self._is_starting = False

    def _start_as_the_cells(self, loader: Any, iterate: Callable[[], Any]) -> Any:
        number = self._number_of(loader)
        if not self._runs_as_built():
            with loader_hooks.in_process_for_now(loader):
                return iterate()
        if number not in self._started_early:
            self._started_early[number] = CellLoader(loader, number)
        early = PacedPass(self._pacer, self._started_early[number], epoch=0)
        iterator = early.start(iterate)
        early.drop()
        self._reporter.slot.enter(Phase.SOURCE)
        return iterator

    def _runs_as_built(self) -> bool:
        """Any other run changes the loader first, and then starts it again."""
        is_whole = self._job.only_loader is None and self._job.reduced_to is None
        return is_whole and self._plan.program.runs_as_built

    def has_started(self, cell_loader: CellLoader) -> bool:
        return cell_loader.info.number in self._started_early

    def report_length(self, loader: Loader) -> None:
        """`__len__` may open a file, so it waits for the loop's end unless torch calls it too."""
        self._report_length(loader.inner.dataset, self._number_of(loader.inner))

    def _report_length(self, dataset: Any, number: int) -> None:
        if isinstance(self._plan.program, Train) and sources.is_indexed(dataset):
            with contextlib.suppress(Exception):
                self._reporter.emit(DatasetLength(number, len(dataset)))

    def set_up(self, loader: Loader) -> CellLoader:
        number = self._number_of(loader.inner)
        experiments.alter(loader.inner)
        if loader.holder:
            follower = Follower(loader, number, self._pacer, self._set_up)
            self._following.enter_context(follower.following())
        return self._set_up(loader, number)

    def _set_up(self, loader: Loader, number: int) -> CellLoader:
        cell_loader = self._started_early.get(number) or CellLoader(
            loader.inner, number, owns_workers="dataset" in loader.holder
        )
        cell_loader.describe_state(loader.outer)
        feed = samplers.feed_of(loader.outer, loader.inner)
        info = replace(cell_loader.info, label=loader.label, stage=loader.stage, feed=feed)
        info = replace(info, is_endless=kept_iterators.is_endless(loader.outer, loader.inner))
        if self._plan.settings.world_size > 1 or self._plan.settings.resume or info.is_endless:
            info = replace(info, sampling=samplers.sampling_of(loader))
        if self._plan.memory_limit and self._built_in_test:
            inherited = sum(each.bytes for each in holdings(cell_loader.roots))
            info = replace(info, inherited_bytes=inherited)
        cell_loader.info = info
        self._reporter.emit(info)
        if sources.asks_for_length(loader.inner):
            self._report_length(loader.inner.dataset, number)
        if workers := self._plan.experiment.pretend_workers:
            cell_loader.pretend_to_be_worker(workers)
        return cell_loader
