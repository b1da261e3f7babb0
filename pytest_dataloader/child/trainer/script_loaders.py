"""Keeps track of the loaders that a script builds and iterates. Runs in the trainer.

No loader is kept alive here, since its persistent workers would live on with it.
"""

from __future__ import annotations

import hashlib
import os
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from pytest_dataloader.child.trainer.budget import Account
from pytest_dataloader.model.places import Frame
from pytest_dataloader.objects import builders, sources


class Pass(Protocol):
    """One iteration over a loader."""

    batches: int

    def start(self, iterate: Callable[[], Any]) -> Any: ...
    def next(self, iterator: Any) -> Any: ...
    def hold(self) -> None: ...
    def end(self, cut_short: bool) -> None: ...
    def drop(self) -> None: ...


class Observer(Protocol):
    """Sets a script's loaders up for the cell, with taps or without."""

    def prepare(self, loader: Any, number: int, key: str) -> None: ...
    def forget(self, number: int) -> None: ...
    def new_pass(self, loader: Any, number: int, epoch: int) -> Pass: ...


@dataclass
class SeenLoader:
    number: int
    #: Unlike its number, this does not depend on the loaders that only some ranks have.
    key: str
    #: By the stack from which the script iterates it.
    accounts: dict[object, Account] = field(default_factory=dict)
    passes: int = 0
    #: Its `__iter__` or `__next__` is running, so a hook that fires now is that of a base class.
    is_busy: bool = False


class ScriptLoaders:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._seen: dict[int, SeenLoader] = {}
        self._count = 0
        self._built_by: Counter[str] = Counter()
        self._built: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._datasets_read: set[int] = set()
        #: The accounts of loaders that are gone, by the lines that built them.
        self._left_over: dict[object, dict[object, Account]] = {}

    def note_built(self, loader: Any) -> None:
        self._built[id(loader)] = loader

    def meet(self, loader: Any) -> SeenLoader:
        """Sets a loader up for the cell when it is first iterated."""
        if id(loader) not in self._seen:
            # A script may build a new loader for each epoch, and each goes on where the last ended.
            lines = builders.building_stack(loader), type(loader.dataset)
            seen = SeenLoader(self._count, self._key_for(lines), self._left_over.pop(lines, {}))
            self._seen[id(loader)] = seen
            self._count += 1
            weakref.finalize(loader, self._forget, id(loader), lines).atexit = False
            self._datasets_read.add(id(loader.dataset))
            self._observer.prepare(loader, seen.number, seen.key)
        return self._seen[id(loader)]

    def _key_for(self, lines: tuple[tuple[tuple[Any, ...], ...], type]) -> str:
        stack, kind = lines
        # Below the script, a trainer that is a fork has the frames of the test.
        modules = [n for n, frame in enumerate(stack) if Frame(*frame).function == "<module>"]
        stack = stack[max(modules, default=0) :]
        digest = hashlib.sha256(ascii((stack, kind.__qualname__)).encode()).hexdigest()[:16]
        self._built_by[digest] += 1
        return f"{digest}-{self._built_by[digest]}"

    def _forget(self, key: int, lines: object) -> None:
        seen = self._seen.pop(key)
        self._left_over[lines] = seen.accounts
        self._observer.forget(seen.number)

    def any_is_busy(self) -> bool:
        return any(seen.is_busy for seen in list(self._seen.values()))

    def unread(self) -> list[str]:
        """Where each loader was built whose data the script has not begun to read."""
        places = []
        for loader in list(self._built.values()):
            if sources.is_loader(loader) and id(loader.dataset) not in self._datasets_read:
                frame = builders.built_at(loader)
                places.append(
                    f"{os.path.basename(frame.file)}:{frame.line}" if frame else "a library"
                )
        return places
