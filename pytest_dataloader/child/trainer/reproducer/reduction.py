"""A candidate for a reproducer: the user's loader with parts taken away."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch.utils.data as data

from pytest_dataloader.compat import torch_internals
from pytest_dataloader.model.cell import MAIN, Cell
from pytest_dataloader.objects import sources
from pytest_dataloader.objects.graph import attributes, is_a, is_array, is_tensor, walk
from pytest_dataloader.protocol.plan import Request

#: What may be taken away besides attributes. `class` is a loader's subclass or wrapper.
PARTS = ("class", "collate_fn", "worker_init_fn", "before_epoch", "step", "sampler", "drop_last")
_ENTRY_POINTS = ("__getitem__", "__getitems__", "__iter__")


@dataclass(frozen=True)
class Case:
    start: str
    workers: int
    prefetch: int
    persistent: bool
    epochs: int
    #: Batches read in each epoch.
    batches: int | None
    #: Stands in for the sampler.
    order: tuple[Request, ...] | None = None
    without: frozenset[str] = frozenset()
    #: Attributes that are deleted, and those that keep only the rows that `order` reads.
    deleted: frozenset[str] = frozenset()
    thinned: frozenset[str] = frozenset()

    @property
    def cell(self) -> Cell:
        cell = Cell(self.start, self.start, self.workers, self.prefetch, self.persistent)
        return cell if self.workers else MAIN

    def indices(self, batched: bool) -> list[Any]:
        return [i for request in self.order or () for i in (request if batched else [request])]

    def apply(self, outer: Any, inner: Any) -> tuple[Any, Any]:
        """Runs in the trainer, on its own copy of the objects."""
        batched = inner.batch_sampler is not None
        for path, holder, name in list(_attributes(inner.dataset)):
            if path in self.deleted:
                del vars(holder)[name]
            elif path in self.thinned:
                rows = vars(holder)[name]
                vars(holder)[name] = {index: rows[index] for index in self.indices(batched)}
        if "class" in self.without:
            plain = data.DataLoader(inner.dataset, **self.options(inner))
            return plain, plain
        if self.order is not None:
            torch_internals.set_options(
                inner, **{"batch_sampler" if batched else "sampler": self.order}
            )
        return outer, inner

    def options(self, loader: Any) -> dict[str, Any]:
        """The arguments of a plain `DataLoader` that loads as this case does."""
        batches, sampler = loader.batch_sampler, loader.sampler
        options: dict[str, Any] = {}
        if self.order is not None and batches is not None:
            options["batch_sampler"] = list(self.order)
        elif self.order is not None:
            options |= {"batch_size": None, "sampler": list(self.order)}
        elif batches is not None and loader.batch_size is None:
            options["batch_sampler"] = batches
        else:
            options["batch_size"] = loader.batch_size
            if loader.drop_last and "drop_last" not in self.without:
                options["drop_last"] = True
            in_order = type(sampler) is data.SequentialSampler or is_a(
                loader.dataset, data.IterableDataset
            )
            if not in_order and "sampler" not in self.without:
                shuffles = type(sampler) is data.RandomSampler and not sampler.replacement
                options |= {"shuffle": True} if shuffles else {"sampler": sampler}
        for name in ("collate_fn", "worker_init_fn"):
            usual = (None, data.default_collate, data.default_convert)
            if name not in self.without and getattr(loader, name) not in usual:
                options[name] = getattr(loader, name)
        return options


def _attributes(dataset: Any) -> Iterator[tuple[str, Any, str]]:
    """Of the dataset, and of the datasets inside it."""
    for path, holder in walk({"dataset": dataset}):
        if (holder is dataset or is_a(holder, data.Dataset)) and hasattr(holder, "__dict__"):
            yield from ((f"{path}.{name}", holder, name) for name in vars(holder))


@dataclass(frozen=True)
class Survey:
    """What of a loader could be taken away."""

    parts: list[str]
    deletable: list[str]
    #: The attributes that could be indexed by sample, with their lengths.
    long: dict[str, int]

    @classmethod
    def of(cls, loader: sources.Loader) -> Survey:
        """Runs in the trainer."""
        inner = loader.inner
        present = Case("fork", 0, 0, False, 1, None).options(inner)
        parts = [name.replace("shuffle", "sampler") for name in present]
        deletable, long = [], {}
        for path, holder, name in _attributes(inner.dataset):
            # What reading a sample names stays, so that the script works once the fault is mended.
            methods: list[Any] = [getattr(type(holder), each, None) for each in _ENTRY_POINTS]
            if not any(name in m.__code__.co_names for m in methods if hasattr(m, "__code__")):
                deletable.append(path)
            value = attributes(holder)[name]
            if is_a(value, (list, tuple, dict)) or (
                (is_tensor(value) or is_array(value)) and value.ndim
            ):
                long[path] = len(value)
        return cls([part for part in PARTS if part in parts], deletable[:200], long)
