"""Finds the loaders that another object iterates: a wrapper of several, or a dataset that owns one.

That object is their host. The loop reads only the host, and a cell varies the loaders in it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader

from pytest_dataloader.compat import torch_internals
from pytest_dataloader.objects.graph import Edge, attributes, is_a, walk

#: A loader that lies deeper in an object than this is no part of it.
DEEPEST = 4


def is_loader(value: Any) -> bool:
    return is_a(value, DataLoader) and "num_workers" in vars(value)


class LateIterator:
    """Stands in for a loader's iterator, and starts that when it is first asked for anything."""

    def __init__(self, loader: Any, start: Callable[[], Any]) -> None:
        self.loader, self.start = loader, start
        self.real: Any = None

    def started(self) -> Any:
        if self.real is None:
            self.real = self.start()
        return self.real

    def __iter__(self) -> LateIterator:
        return self

    def __next__(self) -> Any:
        return next(self.started())

    def __len__(self) -> int:
        return len(self.loader)

    def __getattr__(self, name: str) -> Any:
        if name == "real":
            raise AttributeError(name)
        return getattr(self.started(), name)

    def __reduce__(self) -> Any:
        return self.started().__reduce__()


def is_iterator(value: Any) -> bool:
    return torch_internals.is_iterator(value) or is_a(value, LateIterator)


def near(roots: Mapping[str, Any]) -> Iterator[Edge]:
    objects = walk(roots, stop=lambda value: is_loader(value) or is_iterator(value))
    return ((path, value) for path, value in objects if path.count(".") <= DEEPEST)


def loaders_in(roots: Mapping[str, Any]) -> dict[str, Any]:
    """By their paths. A loader of which only the iterator was kept has that iterator's path."""
    objects = dict(near(roots))
    loaders = {path: value for path, value in objects.items() if is_loader(value)}
    for path, value in objects.items():
        if is_iterator(value):
            loader = loader_of(value)
            if not any(each.dataset is loader.dataset for each in loaders.values()):
                loaders[path] = loader
    return loaders


def loader_of(iterator: Any) -> Any:
    if is_a(iterator, LateIterator):
        return iterator.loader
    return torch_internals.loader_like(iterator)


def owns_workers(dataset: Any) -> bool:
    """Whether it seems to read from a loader of its own, so that workers could not read it."""
    values = (value for _, value in near({"dataset": dataset}))
    return any(is_iterator(each) or (is_loader(each) and each.num_workers) for each in values)


def replace_iterators(roots: Mapping[str, Any], replacement: Callable[[Any], Any]) -> None:
    """Of those that are kept in an attribute, a list or a dict."""
    for _, holder in list(near(roots)):
        if is_loader(holder) or is_iterator(holder):
            continue
        if type(holder) in (list, dict):
            for key, value in list(holder.items() if type(holder) is dict else enumerate(holder)):
                if is_iterator(value):
                    holder[key] = replacement(value)
        for name, value in attributes(holder).items():
            if is_iterator(value):
                object.__setattr__(holder, name, replacement(value))
