"""Foreign loaders: those with no `DataLoader` of torch's, known to an adapter or a black box.

Each gets a `Proxy`, which is a `DataLoader` that is never iterated. A cell's options are set on it
and passed on to the adapter, and all that describes a loader takes it for an unbatched stream.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from pytest_dataloader import hookspecs
from pytest_dataloader.model.adapter import Adapter
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.origins import origin_of
from pytest_dataloader.objects.exceptions import describe
from pytest_dataloader.objects.graph import is_a, safe_repr, type_name

HOOK = "pytest_dataloader_adapt"
THREADS = "threads"


class Batches(IterableDataset):  # type: ignore[misc]
    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __iter__(self) -> Iterator[Any]:
        yield from self.loader


class Proxy(DataLoader):  # type: ignore[misc]
    def __init__(self, source: Any, adapter: Adapter | None) -> None:
        """With no adapter, the source is a black box."""
        super().__init__(Batches(source), batch_size=None)
        self.source, self.adapter = source, adapter
        self.num_workers = adapter.workers if adapter else 0
        self.start = adapter.start if adapter else None

    def vary(self, workers: int | None, start: str | None) -> None:
        """None leaves the loader's own. It gets no workers unasked, since it may bear none."""
        if not (adapter := self.adapter):
            return
        with blaming_adapter(self.source):
            if adapter.set_workers and workers not in (None, self.num_workers):
                assert workers is not None
                adapter.set_workers(workers)
                self.num_workers = workers
            if adapter.set_start and start and self.start != THREADS:
                adapter.set_start(start)
                self.start = start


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


def parts_for(source: Any, adapter: Adapter | None) -> tuple[Any, Any]:
    """What the training loop iterates, and the `DataLoader` that a cell varies."""
    outer = source if adapter is None or adapter.iterable is None else adapter.iterable
    if not is_iterable(outer):
        raise UsageError(
            f"{type_name(outer)} cannot be iterated: have its {HOOK} return Adapter(iterable=...)"
        )
    if adapter and adapter.torch_loader is not None:
        return outer, adapter.torch_loader
    return outer, Proxy(source, adapter)
