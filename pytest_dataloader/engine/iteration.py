"""Notices loaders that someone else's code builds and iterates: a script's, a test's, a source's.

A subclass need not call `DataLoader`'s own methods, so the hooks go on every class of the family.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, Dataset

from ..model.events import Frame
from ..model.origins import origin_of
from .capture import current_stack
from .graph import attributes, is_a, qualified, walk

_BUILT_AT = "_dataloader_built_at"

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


def noting_builders(
    on_built: Callable[[Any], object] | None = None,
) -> contextlib.AbstractContextManager[None]:
    """Has each new loader remember the user's lines that built it."""

    def build(loader: Any, initialise: Callable[[], None]) -> None:
        initialise()
        frames = [frame for frame in current_stack() if origin_of(frame.file) == "user"]
        # A subclass's constructor is not the line that anyone looks for.
        while frames[1:] and frames[-1].function == "__init__" and type(loader) is not DataLoader:
            frames.pop()
        vars(loader)[_BUILT_AT] = tuple(map(tuple, frames))
        if on_built:
            on_built(loader)

    return hooked("__init__", build)


def building_stack(loader: Any) -> tuple[tuple[Any, ...], ...]:
    stack: tuple[tuple[Any, ...], ...] = vars(loader).get(_BUILT_AT, ())
    return stack


def built_at(loader: Any) -> Frame | None:
    stack = building_stack(loader)
    return Frame(*stack[-1]) if stack else None


def _under_construction() -> Iterator[Any]:
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        code = frame.f_code
        if code.co_name == "__init__" and code.co_argcount:
            yield frame.f_locals.get(code.co_varnames[0])


def is_being_built(loader: Any) -> bool:
    return any(each is loader for each in _under_construction())


def starts_early(loader: Any) -> bool:
    """Whether the loader is iterated by its own constructor, or by that of a wrapper."""
    return any(
        each is loader or (hasattr(type(each), "__iter__") and not is_a(each, Dataset))
        for each in _under_construction()
    )


def is_fetching() -> bool:
    """Whether a dataset is being read in this thread. It may run a loader of its own."""
    return any(frame.file.endswith("_utils/fetch.py") for frame in current_stack())


def kind_of(loader: Any) -> str:
    """Equal for loaders that one line builds from the same classes, sizes and numbers.

    Strings and tensors are left out: temporary paths and random data differ in every test.
    """
    parts: list[object] = [built_at(loader), loader.batch_size, loader.num_workers]
    names = ("dataset", "collate_fn", "worker_init_fn", "sampler")
    for path, value in walk({name: getattr(loader, name) for name in names}):
        if "pathlib" not in type(value).__module__ and not path.split(".")[-1].startswith("_"):
            own = attributes(value).items()
            numbers = [(k, v) for k, v in own if type(v) in (int, float, bool, type(None))]
            size = len(value) if type(value) in (list, tuple, dict) else None
            named = value if type(value).__name__ == "function" else type(value)
            parts.append((qualified(named), size, numbers))
    return hashlib.sha256(repr(parts).encode(errors="replace")).hexdigest()[:16]
