"""Wraps a method of `DataLoader` and of every subclass, which need not call their base's."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

#: Is given the loader and a function that makes the real call, and returns the call's result.
Around = Callable[[Any, Callable[[], Any]], Any]


def _family(kind: Any) -> Iterator[type]:
    yield kind
    for below in kind.__subclasses__():
        yield from _family(below)


def _replace(undo: contextlib.ExitStack, kind: type, name: str, value: Any) -> None:
    if name in vars(kind):
        undo.callback(setattr, kind, name, vars(kind)[name])
    else:
        undo.callback(delattr, kind, name)
    setattr(kind, name, value)


@contextlib.contextmanager
def hooked(name: str, around: Around) -> Iterator[None]:
    """Wraps a method in `DataLoader` and in its subclasses, also those that are defined later."""
    hooks: list[Any] = []

    def wrap(kind: type) -> None:
        real = inspect.getattr_static(kind, name, None)
        if not inspect.isfunction(real) or real in hooks:
            return

        # Lightning and accelerate read the constructor's signature.
        @functools.wraps(real)
        def hook(loader: Any, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            return around(loader, functools.partial(real, loader, *args, **kwargs))

        hooks.append(hook)
        _replace(undo, kind, name, hook)

    earlier = inspect.getattr_static(DataLoader, "__init_subclass__")

    def on_subclass(kind: type, /, **kwargs: Any) -> None:
        earlier.__get__(None, kind)(**kwargs)
        wrap(kind)

    with contextlib.ExitStack() as undo:
        for kind in _family(DataLoader):
            wrap(kind)
        _replace(undo, DataLoader, "__init_subclass__", classmethod(on_subclass))
        yield
