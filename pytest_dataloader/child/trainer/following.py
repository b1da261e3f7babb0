"""Follows the loaders that a host iterates, as a wrapper of several or a patch queue does.

The loop reads the host. Each `DataLoader` that is iterated during such a read gets the cell's
options, and a pass of its own. An extra run takes one of them out, and reads it alone.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from pytest_dataloader.child.taps.reporter import current_reporter
from pytest_dataloader.child.trainer import cell_loader as kept_iterators
from pytest_dataloader.child.trainer.cell_loader import CellLoader
from pytest_dataloader.child.trainer.pacing import PacedPass, Pacer
from pytest_dataloader.compat import loader_hooks
from pytest_dataloader.model import changes
from pytest_dataloader.objects.loaders import foreign, held
from pytest_dataloader.objects.loaders.sources import Loader
from pytest_dataloader.protocol.progress import MOST_HELD, Phase, Restarted, Turned, held_number

#: Gives a loader the cell's options, under this number.
SetUp = Callable[[Loader, int], CellLoader]


class _Reached(BaseException):
    """Leaves the host's code, once that has come to the loader which an extra run is about."""


class HeldLoaders:
    """Numbers a host's loaders alike in every run: first those that it is seen to hold."""

    def __init__(self, host: Loader) -> None:
        self._host = host
        self.known: list[Loader] = []
        for path, loader in host.held.items():
            self._add(loader, path)
        for path, value in held.near(host.holder):
            kept_iterators.refuse_tests_workers(path, value)
        held.replace_iterators(host.holder, self._started_again)

    def _add(self, loader: Any, path: str | None) -> None:
        host = self._host
        label = path or f"{type(loader).__name__} over {type(loader.dataset).__name__}"
        label = label.removeprefix("loader.")
        label = f"{host.label}.{label}" if host.label else label
        has_steps = path and path.startswith("loader")
        steps = host.steps + path.removeprefix("loader") if path and has_steps else ""
        self.known.append(Loader(loader, loader, label, steps, host.stage, host=host.outer))

    def position_of(self, loader: Any) -> int:
        """A host may build its loader anew for each epoch, over the same dataset."""
        inners = [each.inner for each in self.known]
        same = [n for n, own in enumerate(inners) if own is loader]
        same = same or [n for n, own in enumerate(inners) if own.dataset is loader.dataset]
        if same:
            self.known[same[0]] = replace(self.known[same[0]], outer=loader, inner=loader)
            return same[0]
        self._add(loader, None)
        return len(self.known) - 1

    def _started_again(self, iterator: Any) -> held.LateIterator:
        """Its workers are not the cell's, and may be those of the test process."""
        loader = held.loader_of(iterator)
        loader = next((e.inner for e in self.known if e.inner.dataset is loader.dataset), loader)
        kept_iterators.retire(iterator.real if type(iterator) is held.LateIterator else iterator)
        return held.LateIterator(loader, functools.partial(iter, loader))

    @changes.experiment(
        "A host is read with no workers, until it iterates the loader that an extra run is about.",
        test="test_a_loader_that_its_host_builds_is_compared_alone",
    )
    def take_out(self, position: int) -> Loader | None:
        def until_reached(loader: Any, iterate: Callable[[], Any]) -> Any:
            if loader is self._host.inner or not held.is_loader(loader):
                return iterate()
            if self.position_of(loader) == position:
                raise _Reached
            with loader_hooks.in_process_for_now(loader):
                return iterate()

        if position >= len(self.known):
            reporter = current_reporter()
            batches = foreign.iterable_of(self._host.outer, self._host.inner)
            with loader_hooks.hooked("__iter__", until_reached), contextlib.suppress(_Reached):
                for _ in batches:
                    reporter.slot.ticks += 1
            reporter.emit(Restarted())
        return self.known[position] if position < len(self.known) else None


@changes.tap(
    "A loader that a wrapper or a dataset iterates is followed through a stand-in iterator.",
    test="test_each_loader_of_a_wrapper_is_varied_and_named",
    blind_spot="One that another thread iterates is varied, but its epochs are not told apart.",
)
class Follower:
    def __init__(self, host: Loader, number: int, pacer: Pacer, set_up: SetUp) -> None:
        self._number, self._pacer, self._set_up = number, pacer, set_up
        self._reporter = pacer.reporter
        self._loaders = HeldLoaders(host)
        self._cell_loaders: dict[int, CellLoader] = {}
        self._passes: Counter[int] = Counter()
        for position in range(len(self._loaders.known)):
            self._cell_loader_at(position)

    def following(self) -> contextlib.AbstractContextManager[None]:
        return loader_hooks.hooked("__iter__", self._iterate)

    def _cell_loader_at(self, position: int) -> CellLoader:
        loader, earlier = self._loaders.known[position], self._cell_loaders.get(position)
        if not earlier or earlier.loader is not loader.inner:
            number = held_number(self._number, position)
            self._cell_loaders[position] = self._set_up(loader, number)
        return self._cell_loaders[position]

    @property
    def is_reading_host(self) -> bool:
        slot = self._reporter.slot
        in_loop = threading.current_thread() is threading.main_thread()
        is_own = self._reporter is current_reporter() and self._reporter.is_of_this_process
        return in_loop and is_own and (slot.loader, slot.phase) == (self._number, Phase.FETCH)

    def _iterate(self, loader: Any, iterate: Callable[[], Any]) -> Any:
        has_room = len(self._loaders.known) < MOST_HELD
        if not (self.is_reading_host and held.is_loader(loader) and has_room):
            return iterate()
        position, epoch = self._loaders.position_of(loader), self._reporter.slot.epoch
        with self.aside():
            cell_loader = self._cell_loader_at(position)
            if self._passes[position] != epoch:
                cell_loader.info = replace(cell_loader.info, is_out_of_step=True)
            one_pass = PacedPass(self._pacer, cell_loader, self._passes[position])
            self._passes[position] += 1
            return _Followed(one_pass.start(iterate), one_pass, self)

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Lets a held loader be the current one, in the middle of a read of its host."""
        reporter, host = self._reporter, self._pacer.current
        roots, has_failed = reporter.roots, True
        try:
            with reporter.slot.restored():
                yield
            has_failed = False
        finally:
            self._pacer.current, reporter.roots = host, roots
            reporter.is_passing_error_on = has_failed
            if not has_failed:
                reporter.emit(Turned(self._number))


class _Followed(loader_hooks.IteratorStandIn):
    """Stands in for a held loader's iterator."""

    def __init__(self, real: Any, one_pass: PacedPass, follower: Follower) -> None:
        self._real, self._pass, self._follower = real, one_pass, follower

    def __del__(self) -> None:
        if self._pass.is_open:
            self._pass.drop()

    def __next__(self) -> Any:
        if not (self._pass.is_open and self._follower.is_reading_host):
            return next(self._real)
        with self._follower.aside():
            try:
                return self._pass.next(self._real)
            except StopIteration:
                self._pass.end(cut_short=False)
        raise StopIteration
