"""Notices loaders that someone else's code builds and iterates: a script's, or a test's."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from ..model.events import Frame
from ..model.origins import origin_of
from .capture import current_stack
from .graph import attributes, qualified, walk

_BUILT_AT = "_dataloader_built_at"


def note_builders() -> Callable[[], None]:
    """Has each new loader remember the user's line that built it. Returns the undo."""
    real = DataLoader.__init__

    def remember(loader: Any, *args: Any, **kwargs: Any) -> None:
        real(loader, *args, **kwargs)
        frames = [frame for frame in current_stack() if origin_of(frame.file) == "user"]
        # A subclass's constructor is not the line that anyone looks for.
        while frames[1:] and frames[-1].function == "__init__" and type(loader) is not DataLoader:
            frames.pop()
        if frames:
            vars(loader)[_BUILT_AT] = tuple(frames[-1])

    # Lightning and accelerate read the constructor's signature.
    DataLoader.__init__ = functools.wraps(real)(remember)
    return lambda: setattr(DataLoader, "__init__", real)


def built_at(loader: Any) -> Frame | None:
    place = vars(loader).get(_BUILT_AT)
    return Frame(*place) if place else None


def before_iterating(meet: Callable[[Any], None]) -> Callable[[], None]:
    """Calls `meet` whenever a loader is about to be iterated. Returns the undo."""
    real = DataLoader.__iter__

    def iterate(loader: Any) -> Any:
        __tracebackhide__ = True
        meet(loader)
        return real(loader)

    DataLoader.__iter__ = functools.wraps(real)(iterate)
    return lambda: setattr(DataLoader, "__iter__", real)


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
