"""Sets a loader up for a cell. Runs in the trainer, which has its own copy of every object."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import IterableDataset, default_collate, default_convert

from ..model.events import LoaderInfo
from . import cuda, generators, internals, probe
from .crew import Crew
from .graph import is_a
from .iteration import built_at
from .worker import ReportingInit

#: Iterators of the test process's persistent workers. Dropping one would shut those down.
_inherited: list[Any] = []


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


class Variant:
    """A `DataLoader`, changed in place to run as the cell asks."""

    def __init__(self, loader: Any, number: int, default_workers: int = 2) -> None:
        self.loader = loader
        this = probe.current()
        cell, own_workers = this.plan.cell, loader.num_workers
        self.roots = {
            "dataset": loader.dataset,
            "collate_fn": loader.collate_fn,
            "worker_init_fn": loader.worker_init_fn,
        }
        workers = (own_workers or default_workers) if cell.workers is None else cell.workers
        persistent = loader.persistent_workers if cell.persistent is None else cell.persistent
        prefetch = cell.prefetch or loader.prefetch_factor or 2
        pin_memory = bool(loader.pin_memory)
        self.crew = Crew(workers, number) if workers else None
        _inherited.append(internals.take_live_iterator(loader))
        internals.set_options(
            loader,
            num_workers=workers,
            prefetch_factor=prefetch if workers else None,
            persistent_workers=bool(workers and persistent),
            timeout=loader.timeout if workers else 0,
            pin_memory=pin_memory
            and this.ticket.gpu
            and not (cuda.watcher and cuda.watcher.simulated),
            worker_init_fn=loader.worker_init_fn and ReportingInit(loader.worker_init_fn),
        )
        internals.set_options(loader, multiprocessing_context=self.crew)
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
        )
        # Asking a stream for its length would make torch warn when it yields more.
        if not self.info.stream:
            with contextlib.suppress(Exception):
                self.info = replace(self.info, length=len(loader))
        if this.plan.record:
            stored = generators.stored_in(self.roots)
            for path, state in this.plan.experiment.generators.items():
                if path in stored:
                    generators.restore(stored[path], state)
            states = {path: generators.state_of(each) for path, each in list(stored.items())[:100]}
            self.info = replace(self.info, generators=states)

    @property
    def sampler(self) -> Any:
        """The object that draws the indices."""
        batches = self.loader.batch_sampler
        plain = batches is None or type(batches) is torch.utils.data.BatchSampler
        return self.loader.sampler if plain else batches

    def replay(self, order: tuple[Any, ...]) -> None:
        name = "batch_sampler" if self.info.batched else "sampler"
        sampler = getattr(self.loader, name)
        if not isinstance(sampler, Replay):
            sampler = Replay(sampler)
            internals.set_options(self.loader, **{name: sampler})
        sampler.order = order

    def pretend_to_be_worker(self, workers: int) -> None:
        seed, dataset = 0x5EED, self.loader.dataset
        internals.pretend_to_be_worker(
            id=workers - 1, num_workers=workers, seed=seed, dataset=dataset
        )
        if init := self.roots["worker_init_fn"]:
            init(workers - 1)
