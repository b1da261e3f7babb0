"""Tells where a loader was built, and from where it is being iterated, by reading the stack.

The trainer uses this for a script's loaders and a source's, and the audit for a test's.
"""

from __future__ import annotations

import contextlib
import hashlib
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, Dataset

from pytest_dataloader.compat.loader_hooks import hooked, hooked_foreign
from pytest_dataloader.model.origins import is_fetcher, origin_of
from pytest_dataloader.model.places import Frame
from pytest_dataloader.objects.exceptions import current_stack
from pytest_dataloader.objects.graph import attributes, is_a, qualified, walk
from pytest_dataloader.objects.loaders.foreign import source_of
from pytest_dataloader.objects.side_table import SideTable

_stacks: SideTable[tuple[tuple[Any, ...], ...]] = SideTable()


@contextlib.contextmanager
def noting_builders(on_built: Callable[[Any], object] | None = None) -> Iterator[None]:
    """Notes the user's lines that build each new loader."""

    def build(loader: Any, initialise: Callable[[], None]) -> None:
        initialise()
        frames = [frame for frame in current_stack() if origin_of(frame.file) == "user"]
        # A subclass's constructor is not the line that anyone looks for.
        while frames[1:] and frames[-1].function == "__init__" and type(loader) is not DataLoader:
            frames.pop()
        _stacks.put(loader, tuple(map(tuple, frames)))
        if on_built:
            on_built(loader)

    with hooked("__init__", build), hooked_foreign("__init__", build):
        yield


def building_stack(loader: Any) -> tuple[tuple[Any, ...], ...]:
    return _stacks.get(source_of(loader)) or ()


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
    """Whether workers that start now will still serve the loader when training begins.

    They do if they are persistent, or if its own constructor or a wrapper's starts them.
    """
    return loader.persistent_workers or any(
        each is loader or (hasattr(type(each), "__iter__") and not is_a(each, Dataset))
        for each in _under_construction()
    )


def is_fetching() -> bool:
    """Whether a dataset is being read in this thread. It may run a loader of its own."""
    return any(is_fetcher(frame.file) for frame in current_stack())


def kind_of(loader: Any) -> str:
    """Equal for loaders that one line builds from the same classes, sizes and numbers.

    Strings and tensors are left out: temporary paths and random data differ in every test.
    """
    parts: list[object] = [built_at(loader)]
    roots = {"loader": loader}
    if is_a(loader, DataLoader):
        parts += [loader.batch_size, loader.num_workers]
        names = ("dataset", "collate_fn", "worker_init_fn", "sampler")
        roots = {name: getattr(loader, name) for name in names}
    for path, value in walk(roots):
        if "pathlib" not in type(value).__module__ and not path.split(".")[-1].startswith("_"):
            own = attributes(value).items()
            numbers = [(k, v) for k, v in own if type(v) in (int, float, bool, type(None))]
            size = len(value) if type(value) in (list, tuple, dict) else None
            named = value if type(value).__name__ == "function" else type(value)
            parts.append((qualified(named), size, numbers))
    return hashlib.sha256(repr(parts).encode(errors="replace")).hexdigest()[:16]
