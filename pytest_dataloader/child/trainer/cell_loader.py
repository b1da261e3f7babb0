"""Sets a loader up for a cell. Runs in the trainer, which has its own copy of every object."""

from __future__ import annotations

import itertools
import warnings
import weakref
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch.utils.data import BatchSampler, IterableDataset, default_collate, default_convert

from pytest_dataloader.child.taps import cuda
from pytest_dataloader.child.taps.reporter import current_reporter
from pytest_dataloader.child.trainer import conditions, kept_iterators
from pytest_dataloader.child.trainer.worker_context import WorkerContext
from pytest_dataloader.child.worker.worker import ReportingInit
from pytest_dataloader.compat import torch_internals
from pytest_dataloader.objects import feeds, generators, handlers, sources
from pytest_dataloader.objects.builders import built_at
from pytest_dataloader.objects.graph import is_a
from pytest_dataloader.protocol.programs import Train
from pytest_dataloader.protocol.progress import LoaderInfo

#: Each generator's state is sent to the controller, and a dataset may hold one for each sample.
_MOST_GENERATORS = 100
_PRETENDED_SEED = 0x5EED


class _GivenOrder:
    """Stands in for a sampler, and yields the requests that it is given."""

    def __init__(self, original: Any) -> None:
        self.original = original
        self.order: tuple[Any, ...] = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.order)

    def __len__(self) -> int:
        return len(self.order)

    def __getattr__(self, name: str) -> Any:
        if name == "original":
            raise AttributeError(name)
        return getattr(self.original, name)


class CellLoader:
    """A `DataLoader`, changed in place to run as the cell asks."""

    def __init__(self, loader: Any, number: int, default_workers: int = 2) -> None:
        """`default_workers` is for a loader that has none of its own."""
        # Weak, since a script's loader may end its persistent workers by going out of scope.
        self._loader = weakref.ref(loader)
        self._plan = current_reporter().plan
        #: The user's objects that a worker gets, by the names that findings give them.
        self.roots = {
            "dataset": loader.dataset,
            "collate_fn": loader.collate_fn,
            "worker_init_fn": loader.worker_init_fn,
        }
        self.context: WorkerContext | None = None
        own_workers = loader.num_workers
        kept_iterators.retire_persistent_workers(loader)
        workers = 0
        if not sources.uses_threads(loader):
            conditions.vary(loader, self._plan, default_workers)
            workers = loader.num_workers
        if workers > own_workers:
            # torch's advice would be about a number that the user did not choose.
            warnings.filterwarnings("ignore", "This DataLoader will create")
        self.info = self._describe(number, workers, own_workers)
        self._add_taps()
        if self._plan.record:
            self._note_generators()

    @property
    def loader(self) -> Any:
        return self._loader()

    def _describe(self, number: int, workers: int, own_workers: int) -> LoaderInfo:
        loader = self.loader
        is_own_run = isinstance(self._plan.program, Train)
        return LoaderInfo(
            number=number,
            name=type(loader).__name__,
            stream=is_a(loader.dataset, IterableDataset),
            batched=loader.batch_sampler is not None,
            batch_size=loader.batch_size,
            length=sources.length_of(loader),
            workers=workers,
            own_workers=own_workers,
            prefetch=loader.prefetch_factor,
            persistent=loader.persistent_workers,
            pin_memory=bool(loader.pin_memory),
            has_init=loader.worker_init_fn is not None,
            built_at=built_at(loader),
            custom_collate=loader.collate_fn not in (default_collate, default_convert),
            held=self._plan.settings.held,
            stateless=sources.stateless_class(loader) if self._plan.settings.resume else None,
            in_order=vars(loader).get("in_order", True),
            feed=feeds.feed_of(loader, loader),
            may_hide_errors=is_own_run and handlers.may_hide_errors({"dataset": loader.dataset}),
        )

    def _add_taps(self) -> None:
        loader, info = self.loader, self.info
        if info.pin_memory and cuda.is_simulated():
            # There is no device to pin for, though in training there is.
            torch_internals.set_options(loader, pin_memory=False)
        if not info.workers:
            return
        self.context = WorkerContext(info.workers, info.number, loader.multiprocessing_context)
        torch_internals.set_options(loader, multiprocessing_context=self.context)
        if info.has_init:
            torch_internals.set_options(loader, worker_init_fn=ReportingInit(loader.worker_init_fn))

    def _note_generators(self) -> None:
        """An extra run first puts them in the state that they had in the cell's own run."""
        stored = generators.stored_in(self.roots)
        for path, state in self._plan.experiment.generators.items():
            if path in stored:
                generators.restore(stored[path], state)
        noted = itertools.islice(stored.items(), _MOST_GENERATORS)
        states = {path: generators.state_of(generator) for path, generator in noted}
        self.info = replace(self.info, generators=states)

    def begin_epoch(self, epoch: int) -> None:
        if self.context:
            self.info = replace(self.info, start=self.context.begin_epoch(epoch))

    @property
    def sampler(self) -> Any:
        """The object that draws the indices."""
        batch_sampler = self.loader.batch_sampler
        if batch_sampler is None or type(batch_sampler) is BatchSampler:
            return self.loader.sampler
        return batch_sampler

    def replay(self, order: tuple[Any, ...]) -> None:
        name = "batch_sampler" if self.info.batched else "sampler"
        sampler = getattr(self.loader, name)
        if not isinstance(sampler, _GivenOrder):
            sampler = _GivenOrder(sampler)
            torch_internals.set_options(self.loader, **{name: sampler})
        sampler.order = order

    def pretend_to_be_worker(self, workers: int) -> None:
        """The last of this many, since worker 0 often behaves as no worker does."""
        torch_internals.pretend_to_be_worker(
            id=workers - 1, num_workers=workers, seed=_PRETENDED_SEED, dataset=self.loader.dataset
        )
        if init := self.roots["worker_init_fn"]:
            init(workers - 1)
