"""Foreign loaders: those with no `DataLoader` of torch's, known to an adapter or a black box.

Each gets a `Proxy`, which is a `DataLoader` with no workers over the foreign loader's batches. So
the taps and the checks take it for a stream that makes its own batches. A cell's options are passed
on to the adapter.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from pytest_dataloader import hookspecs
from pytest_dataloader.compat.loader_hooks import IteratorStandIn
from pytest_dataloader.model.adapter import Adapter
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.origins import origin_of
from pytest_dataloader.objects.exceptions import describe
from pytest_dataloader.objects.graph import is_a, safe_repr, type_name

HOOK = "pytest_dataloader_adapt"


class Batches(IterableDataset):  # type: ignore[misc]
    def __init__(self, loader: Any) -> None:
        self.loader = loader
        #: Is given the loader's own iterator for the next epoch.
        self.on_start: Callable[[Any], object] | None = None

    def __iter__(self) -> Iterator[Any]:
        iterator = iter(self.loader)
        tell, self.on_start = self.on_start, None
        if tell:
            tell(iterator)
        # Not `yield from`, which would close an iterator that the loader keeps for later epochs.
        return (batch for batch in iterator)


def _as_it_is(batch: Any) -> Any:
    return batch


class Proxy(DataLoader):  # type: ignore[misc]
    def __init__(self, source: Any, adapter: Adapter | None = None) -> None:
        """With no adapter, the source is a black box."""
        self.source, self.adapter = source, adapter or Adapter()
        self.workers = self.adapter.workers
        iterable = source if self.adapter.iterable is None else self.adapter.iterable
        if not is_iterable(iterable):
            raise UsageError(
                f"{type_name(iterable)} cannot be iterated: have its {HOOK} return "
                "Adapter(iterable=...)"
            )
        # With a generator of its own, it draws nothing from the user's.
        options = {"collate_fn": _as_it_is, "generator": torch.Generator()}
        super().__init__(Batches(iterable), batch_size=None, **options)

    def let_go(self) -> None:
        """For a proxy that only describes its loader, and must not keep that alive."""
        self.source = self.dataset.loader = None

    def vary(self, workers: int | None, start: str | None) -> None:
        """None leaves the loader's own. It gets no workers unasked, since it may bear none."""
        adapter = self.adapter
        with blaming_adapter(self.source):
            if adapter.set_workers and workers is not None and workers != self.workers:
                adapter.set_workers(workers)
                self.workers = workers
            if adapter.set_start and start:
                adapter.set_start(start)


class ThroughProxy(IteratorStandIn):
    """Stands in for a foreign loader's iterator in a script. Its batches come through a proxy."""

    def __init__(self, source: Any) -> None:
        proxy = Proxy(source, adapter_for(source))
        proxy.dataset.on_start = functools.partial(setattr, self, "_real")
        self._batches = iter(proxy)

    def __next__(self) -> Any:
        return next(self._batches)

    def __bool__(self) -> bool:
        return bool(self._real)


def source_of(loader: Any) -> Any:
    """The user's own loader, which a proxy only stands for."""
    return loader.source if is_a(loader, Proxy) else loader


def iterable_of(outer: Any, inner: Any) -> Any:
    """What a loop with taps iterates."""
    return inner if is_a(inner, Proxy) else outer


@contextlib.contextmanager
def blaming_adapter(source: Any) -> Iterator[None]:
    """An adapter's error says nothing about the loader, so it is no finding."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        info = describe(error)
        own = [frame for frame in info.frames if origin_of(frame.file) == "user"] or info.frames
        place = f"{os.path.basename(own[-1].file)}:{own[-1].line}"
        raise UsageError(
            f"the adapter for {type_name(source)} raised {' '.join(str(info).split())} at {place}: "
            f"mend it, or write a {HOOK} in conftest.py, which goes before the built-in ones"
        ) from None


def ask_plugins(source: Any) -> Any:
    """An `Adapter`, the loaders that the source holds, or None."""
    if type(source) in (DataLoader, list, tuple, dict, range):
        return None
    with blaming_adapter(source):
        answer = hookspecs.hooks().pytest_dataloader_adapt(source=source)
    if not (answer is None or isinstance(answer, Adapter | Mapping | Iterator | list | tuple)):
        raise UsageError(
            f"{HOOK} returned {safe_repr(answer)} for {type_name(source)}: return an Adapter, a "
            "mapping of loaders, or None"
        )
    return answer


def adapter_for(source: Any) -> Adapter | None:
    answer = ask_plugins(source)
    return answer if isinstance(answer, Adapter) else None


def is_iterable(value: Any) -> bool:
    """A text or a path can be iterated too, but whoever gives one has meant something else."""
    iterates = getattr(type(value), "__iter__", None) is not None
    return iterates and not is_a(value, (str, bytes, os.PathLike))


def is_black_box(value: Any) -> bool:
    """Whether it can only be iterated, and is no dataset or plain collection."""
    is_data = hasattr(type(value), "__getitem__") or is_a(value, (IterableDataset, set, frozenset))
    return is_iterable(value) and not is_data
