"""A trainer in a command that is only watched. The job must not be able to notice it.

The process is the user's own, so it gets taps and nothing else: no condition, no repair and no
experiment. The job keeps its own loaders and iterators. Their classes are tapped, and what is known
of each is kept beside it, so nothing lives longer than it would. A tap that fails lets go.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from pytest_dataloader.child.follow.hooks import ScriptHooks
from pytest_dataloader.child.follow.loaders import LoaderKeys
from pytest_dataloader.child.taps.install import join_run
from pytest_dataloader.child.taps.reporter import current_reporter
from pytest_dataloader.child.trainer.cell_loader import CellLoader
from pytest_dataloader.child.trainer.children import worker_processes, workers
from pytest_dataloader.child.trainer.pacing import PacedPass, Pacer
from pytest_dataloader.compat import loader_hooks, patches, torch_internals
from pytest_dataloader.model import changes
from pytest_dataloader.objects.exceptions import current_stack, describe
from pytest_dataloader.objects.loaders import builders, foreign, sources
from pytest_dataloader.objects.side_table import SideTable
from pytest_dataloader.protocol.descendants import RUN
from pytest_dataloader.protocol.faults import Surfaced
from pytest_dataloader.protocol.progress import Phase
from pytest_dataloader.protocol.setup import TrainerSetup
from pytest_dataloader.system import environment


@changes.tap(
    "A watched process hears of each pass through torch's iterator classes.",
    test="test_any_tap_may_fail_at_any_call",
)
class WatchHooks(ScriptHooks):
    def __init__(self, setup: TrainerSetup) -> None:
        super().__init__(setup, WatchedTrainer)

    def _loader_hooks(self) -> Iterator[contextlib.AbstractContextManager[None]]:
        yield from torch_internals.hooked_iterators(
            start=functools.partial(self._through, WatchedTrainer.start),
            take=functools.partial(self._through, WatchedTrainer.take),
        )
        yield loader_hooks.hooked_foreign("__iter__", self._pass_to(WatchedTrainer.start_foreign))

    def _through(
        self, method: Callable[..., Any], real: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        call = functools.partial(real, *args, **kwargs)
        return method(self._runner, call, *args, *kwargs.values()) if self._join() else call()

    def _remember_exit(self, leaving: SystemExit) -> SystemExit:
        return _DescribedExit(leaving)


class _DescribedExit(SystemExit):
    """Stands for an exit that the job may yet catch. The real one would keep its frames alive."""

    def __init__(self, leaving: SystemExit) -> None:
        super().__init__(leaving.code)
        self.info = replace(describe(leaving), frames=current_stack())


@dataclass
class _Loader:
    number: int
    key: str
    passes: int = 0


class _WatchedPass(PacedPass):
    def __init__(self, pacer: Pacer, cell_loader: CellLoader, epoch: int) -> None:
        super().__init__(pacer, cell_loader, epoch)
        # A loader with persistent workers holds its iterator, which this pass must not outlive.
        self.loader = None
        #: A call into its iterator is running, so a hook that fires now is that of a base class.
        self.is_busy = False
        #: Nothing else keeps the proxy that describes a foreign loader.
        self.proxy = cell_loader.loader if cell_loader.info.foreign else None

    def reading(self, real: Callable[[], Any]) -> Any:
        """A foreign loader has no fetcher that would tell of its reads."""
        if self.proxy is None:
            return real()
        self._reporter.slot.enter(Phase.FETCH)
        try:
            return real()
        except StopIteration:
            raise
        except Exception as error:
            self._reporter.report(Phase.FETCH, error)
            raise

    def _roots(self) -> dict[str, Any]:
        """An iterator may outlive its loader, so `WatchedTrainer` takes them from the iterator."""
        return self._reporter.roots

    def hold(self) -> None:
        if self.batches == 1 and not self.epoch:
            self._pacer.shm.report_base(self.cell_loader)

    def drop(self) -> None:
        if self.is_open:
            super().drop()


@changes.tap(
    "Under `watch`, a command's trainers and workers get the taps, and no condition or "
    "experiment. torch's iterator classes are tapped, so the job keeps its own objects.",
    test="test_a_job_sees_the_same_with_and_without_watch",
    blind_spot="A loader that is neither torch's nor of a class that a plugin names is not seen. "
    "The last line counts the batches that were.",
)
class WatchedTrainer:
    #: Nothing is ever cut.
    has_interfered = False

    def __init__(self, setup: TrainerSetup) -> None:
        join_run(setup.process)
        workers.known.clear()
        self._reporter = current_reporter()
        self.channel = self._reporter.channel
        self._reporter.slot.enter(Phase.SOURCE)
        self._pacer = Pacer(setup.container)
        self._script_hooks: ScriptHooks
        self._numbers, self._keys = itertools.count(), LoaderKeys()
        self._loaders: SideTable[_Loader] = SideTable()
        self._passes: SideTable[_WatchedPass] = SideTable(
            on_death=functools.partial(patches.attempt, self._drop)
        )
        #: What the trainer was doing when its last call into torch raised, if that did.
        self._failed_in: int | None = None
        self._tapped_iterators: set[type] = set()

    def runner(self, script_hooks: ScriptHooks) -> WatchedTrainer:
        self._script_hooks = script_hooks
        return self

    def start(self, real: Callable[[], Any], iterator: Any, *arguments: Any) -> Any:
        """Is called as an iterator is made, and as a persistent one begins another epoch."""
        loader = next(filter(sources.is_loader, arguments), None)
        earlier = self._passes.get(iterator)
        if loader is None or (earlier and earlier.is_busy) or builders.is_fetching():
            return real()
        self._script_hooks.note_training()
        if earlier:
            earlier.drop()
        one_pass = self._new_pass(loader, earlier)
        self._passes.put(iterator, one_pass)
        # Workers are no trainers, so the hook must do nothing in them or in what they start.
        with environment.changed(RUN, ""):
            return self._within(one_pass, sources.parts_of(loader), lambda: one_pass.start(real))

    def start_foreign(self, source: Any, real: Callable[[], Any]) -> Any:
        """No adapter is asked, since that would run the job's code."""
        if builders.is_fetching():
            return real()
        self._script_hooks.note_training()
        proxy = foreign.Proxy(source)
        one_pass = self._new_pass(proxy, None)
        proxy.let_go()
        start = functools.partial(one_pass.reading, real)
        iterator = self._within(one_pass, {"loader": source}, lambda: one_pass.start(start))
        if inspect.isgenerator(iterator):
            self._passes.put(iterator, one_pass)
            return self._generate(iterator)
        if earlier := self._passes.get(iterator):
            earlier.drop()
        self._passes.put(iterator, one_pass)
        if type(iterator) not in self._tapped_iterators:
            self._tapped_iterators.add(type(iterator))
            patches.wrap(type(iterator), "__next__", self._take_foreign)
        return iterator

    def _take_foreign(self, real: Callable[[Any], Any], /, iterator: Any) -> Any:
        call = functools.partial(real, iterator)
        return self.take(call, iterator) if self._reporter.is_of_this_process else call()

    def _generate(self, generator: Any) -> Iterator[Any]:
        """The class of generators cannot be tapped, so the job gets another generator."""
        with contextlib.closing(generator), contextlib.suppress(StopIteration):
            while True:
                yield patches.call(self._take_foreign, next, generator)

    def _new_pass(self, loader: Any, earlier: _WatchedPass | None) -> _WatchedPass:
        own = foreign.source_of(loader)
        known = self._loaders.get(own) or _Loader(next(self._numbers), self._keys.new(loader))
        self._loaders.put(own, known)
        # The job may have changed the loader's options, but persistent workers keep the old ones.
        cell_loader = earlier.cell_loader if earlier else CellLoader(loader, known.number)
        open_passes = self._pacer.open_passes
        stage = open_passes[0].stage if open_passes else known.number
        cell_loader.info = replace(cell_loader.info, held=1, stage=stage, key=known.key)
        known.passes += 1
        return _WatchedPass(self._pacer, cell_loader, known.passes - 1)

    def take(self, real: Callable[[], Any], iterator: Any, *_: Any) -> Any:
        one_pass = self._passes.get(iterator)
        if one_pass is None or one_pass.is_busy or not one_pass.is_open:
            return real()

        def next_batch() -> Any:
            try:
                batch = one_pass.take(functools.partial(one_pass.reading, real))
            except StopIteration:
                one_pass.end(cut_short=False)
                raise
            one_pass.hold()
            return batch

        is_torchs = one_pass.proxy is None
        roots = torch_internals.parts_of(iterator) if is_torchs else {"iterator": iterator}
        return self._within(one_pass, roots, next_batch)

    def _within(
        self, one_pass: _WatchedPass, roots: dict[str, Any], work: Callable[[], Any]
    ) -> Any:
        """The job's objects are held only while the job itself waits for this call."""
        reporter = self._reporter
        one_pass.is_busy, reporter.roots, self._failed_in = True, roots, None
        try:
            return work()
        except StopIteration:
            raise
        except BaseException:
            self._failed_in = reporter.slot.phase
            raise
        finally:
            one_pass.is_busy, reporter.roots = False, {}
            # A job that has caught an error is back in its own code, and waits for no batch.
            if reporter is current_reporter():
                reporter.slot.enter(Phase.CALLBACK)

    def _drop(self, one_pass: _WatchedPass) -> None:
        # A fork drops its copy of an iterator too.
        if self._reporter.is_of_this_process:
            one_pass.drop()
            workers.forget_the_dead()

    def note_built(self, loader: Any) -> None:
        """Only a script that is stopped early has loaders that it never reached."""

    def stop_if_cut_by(self, error: BaseException) -> None:
        """No error comes from a cut."""

    def become_rank(self, rank: int, size: int) -> None:
        """No samples are compared, so nothing here depends on the rank."""

    def report(self, error: BaseException) -> None:
        workers.report_deaths()
        workers.report_bad_exits()
        worker_processes.explain_failed_start(error)
        if self._failed_in is not None:
            self._reporter.slot.enter(Phase(self._failed_in))
        failure = self._reporter.failure(self._pacer.phase_of(error), error)
        if isinstance(error, _DescribedExit):
            failure = replace(failure, error=error.info)
        self._reporter.emit(Surfaced(failure))
