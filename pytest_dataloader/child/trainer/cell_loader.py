"""Sets a loader up for a cell. Runs in the trainer, which has its own copy of every object."""

from __future__ import annotations

import contextlib
import warnings
import weakref
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    default_collate,
    default_convert,
)

from pytest_dataloader.child.taps import cuda
from pytest_dataloader.child.taps.reporter import current_reporter
from pytest_dataloader.child.trainer import conditions
from pytest_dataloader.child.trainer.worker_context import WorkerContext
from pytest_dataloader.child.worker.worker import ReportingInit
from pytest_dataloader.compat import torch_internals
from pytest_dataloader.objects import generators, sources
from pytest_dataloader.objects.builders import built_at
from pytest_dataloader.objects.graph import attributes, is_a
from pytest_dataloader.protocol.progress import LoaderInfo

#: Iterators whose workers are the test process's. Dropping one would shut those down.
_inherited: list[Any] = []
#: Their length is a sum or a product of lengths that torch asks for anyway.
_COUNTABLE = (SequentialSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


def _retire(iterator: Any) -> None:
    """Ends the workers of an iterator that the cell replaces, if they are this process's."""
    if not torch_internals.shut_down_own_workers(iterator):
        _inherited.append(iterator)


def _length(loader: Any) -> int | None:
    """The plain loop never asks for it, so no `__len__` of the user's own may be run for it."""
    batches, sampler = loader.batch_sampler, loader.sampler
    if type(batches) is BatchSampler:
        sampler = batches.sampler
    elif batches is not None:
        sampler = batches
    if type(sampler) in (*_COUNTABLE, list, tuple, range):
        with contextlib.suppress(Exception):
            return len(sampler if batches is None else batches)
    return None


class Replay:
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
        # Weak, since a script's loader may end its persistent workers by going out of scope.
        self._loader = weakref.ref(loader)
        this = current_reporter()
        own_workers, pin_memory = loader.num_workers, bool(loader.pin_memory)
        self.roots = {
            "dataset": loader.dataset,
            "collate_fn": loader.collate_fn,
            "worker_init_fn": loader.worker_init_fn,
        }
        _retire(torch_internals.take_live_iterator(loader))
        has_threads = sources.uses_threads(loader)
        if not has_threads:
            conditions.vary(loader, this.plan, default_workers)
        workers = 0 if has_threads else loader.num_workers
        if workers > own_workers:
            warnings.filterwarnings("ignore", "This DataLoader will create")
        if pin_memory and cuda.is_simulated():
            # There is no device to pin for, though in training there is.
            torch_internals.set_options(loader, pin_memory=False)
        self.context = (
            WorkerContext(workers, number, loader.multiprocessing_context) if workers else None
        )
        if self.context:
            init = loader.worker_init_fn and ReportingInit(loader.worker_init_fn)
            torch_internals.set_options(
                loader, worker_init_fn=init, multiprocessing_context=self.context
            )
        self.info = LoaderInfo(
            number=number,
            name=type(loader).__name__,
            stream=is_a(loader.dataset, IterableDataset),
            batched=loader.batch_sampler is not None,
            batch_size=loader.batch_size,
            workers=workers,
            own_workers=own_workers,
            prefetch=loader.prefetch_factor,
            persistent=loader.persistent_workers,
            pin_memory=pin_memory,
            has_init=loader.worker_init_fn is not None,
            built_at=built_at(loader),
            custom_collate=loader.collate_fn not in (default_collate, default_convert),
            length=None if is_a(loader.dataset, IterableDataset) else _length(loader),
            held=this.plan.settings.held,
        )
        if this.plan.record:
            stored = generators.stored_in(self.roots)
            for path, state in this.plan.experiment.generators.items():
                if path in stored:
                    generators.restore(stored[path], state)
            states = {path: generators.state_of(each) for path, each in list(stored.items())[:100]}
            self.info = replace(self.info, generators=states)

    @property
    def loader(self) -> Any:
        return self._loader()

    def begin_epoch(self, epoch: int) -> None:
        if self.context:
            self.info = replace(self.info, start=self.context.begin_epoch(epoch))

    def restart_kept_iterators(self) -> None:
        """For a subclass that holds an iterator from before the cell's options were set."""
        loader = self.loader
        for name, value in attributes(loader).items():
            if torch_internals.is_iterator(value) and name != "_iterator":
                _retire(value)
                vars(loader)[name] = DataLoader.__iter__(loader)

    @property
    def sampler(self) -> Any:
        """The object that draws the indices."""
        batches = self.loader.batch_sampler
        plain = batches is None or type(batches) is BatchSampler
        return self.loader.sampler if plain else batches

    def replay(self, order: tuple[Any, ...]) -> None:
        name = "batch_sampler" if self.info.batched else "sampler"
        sampler = getattr(self.loader, name)
        if not isinstance(sampler, Replay):
            sampler = Replay(sampler)
            torch_internals.set_options(self.loader, **{name: sampler})
        sampler.order = order

    def pretend_to_be_worker(self, workers: int) -> None:
        seed, dataset = 0x5EED, self.loader.dataset
        torch_internals.pretend_to_be_worker(
            id=workers - 1, num_workers=workers, seed=seed, dataset=dataset
        )
        if init := self.roots["worker_init_fn"]:
            init(workers - 1)
