"""Keeps track of the loaders that a script builds and iterates. Runs in the trainer.

No loader is kept alive here, since its persistent workers would live on with it.
"""

from __future__ import annotations

import ast
import hashlib
import linecache
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from pytest_dataloader.model import changes
from pytest_dataloader.model.origins import origin_of
from pytest_dataloader.model.places import Frame
from pytest_dataloader.objects.loaders import builders, sources
from pytest_dataloader.protocol.job import ScriptLimits
from pytest_dataloader.protocol.scripts import Unreached


class ScriptPass(Protocol):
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
    def new_pass(self, loader: Any, number: int, epoch: int) -> ScriptPass: ...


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


class LoaderKeys:
    """Names each loader by the lines that built it, so that every rank gives it the same name."""

    def __init__(self) -> None:
        self._built_by: Counter[str] = Counter()

    def new(self, loader: Any) -> str:
        stack, kind = builders.building_stack(loader), type(loader.dataset)
        # Below the script, a trainer that is a fork has the frames of the test.
        modules = [n for n, frame in enumerate(stack) if Frame(*frame).function == "<module>"]
        stack = stack[max(modules, default=0) :]
        digest = hashlib.sha256(ascii((stack, kind.__qualname__)).encode()).hexdigest()[:16]
        self._built_by[digest] += 1
        return f"{digest}-{self._built_by[digest]}"


class ScriptLoaders:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._seen: dict[int, SeenLoader] = {}
        self._count = 0
        self._keys = LoaderKeys()
        self._built: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._datasets_read: set[int] = set()
        #: The file and number of each line that has had a part in building a loader.
        self._building_lines: set[tuple[str, int]] = set()
        #: The accounts of loaders that are gone, by the lines that built them.
        self._left_over: dict[object, dict[object, Account]] = {}

    def note_built(self, loader: Any) -> None:
        self._built[id(loader)] = loader
        self._building_lines.update(frame[:2] for frame in builders.building_stack(loader))

    def meet(self, loader: Any) -> SeenLoader:
        """Sets a loader up for the cell when it is first iterated."""
        if id(loader) not in self._seen:
            # A script may build a new loader for each epoch, and each goes on where the last ended.
            lines = builders.building_stack(loader), type(loader.dataset)
            seen = SeenLoader(self._count, self._keys.new(loader), self._left_over.pop(lines, {}))
            self._seen[id(loader)] = seen
            self._count += 1
            weakref.finalize(loader, self._forget, id(loader), lines).atexit = False
            self._datasets_read.add(id(loader.dataset))
            self._observer.prepare(loader, seen.number, seen.key)
        return self._seen[id(loader)]

    def _forget(self, key: int, lines: object) -> None:
        seen = self._seen.pop(key)
        self._left_over[lines] = seen.accounts
        self._observer.forget(seen.number)

    def any_is_busy(self) -> bool:
        return any(seen.is_busy for seen in list(self._seen.values()))

    def unreached(self, stack: Sequence[Frame]) -> Unreached:
        """`stack` is where the script has ended. Its files are searched for loaders never built."""
        unread = [
            builders.built_at(loader)
            for loader in list(self._built.values())
            if sources.is_loader(loader) and id(loader.dataset) not in self._datasets_read
        ]
        files = dict.fromkeys(frame.file for frame in _own_frames(stack))
        unbuilt = [
            Frame(file, lines[0], "")
            for file in files
            for lines in _lines_that_build(file)
            if self._building_lines.isdisjoint((file, line) for line in lines)
        ]
        return Unreached(tuple(unread), tuple(sorted(unbuilt)))


def _own_frames(stack: Sequence[Frame]) -> list[Frame]:
    """Below the script, a trainer that is a fork has the frames of the test."""
    modules = [n for n, frame in enumerate(stack) if frame.function == "<module>"]
    return [frame for frame in stack[max(modules, default=0) :] if origin_of(frame.file) == "user"]


def _lines_that_build(file: str) -> Iterator[range]:
    """The lines of each call of something that is named like a `DataLoader`."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("DataLoader"):
            yield range(node.lineno, (node.end_lineno or node.lineno) + 1)


# Decides when a training script has run far enough.
#
# A loader may give `batches` x `epochs` batches at each place in the script that iterates it. So a
# pass that only takes the data's mean does not use up the training loop's share.


@dataclass
class Account:
    """The batches of one loader at one place, with those of the loaders that it replaced."""

    given: int = 0
    #: Its passes that have neither ended nor been dropped.
    open_passes: int = 0
    #: The script's count of batches when it last gave one, and when it last began a pass.
    gave_at: int = -1
    began_at: int = -1


@changes.condition(
    "`batches` ends each epoch of a script's loaders, and then the script.",
    test="test_validation_is_reached",
    blind_spot="Caveats name a loader that was not reached, and an error that followed a cut.",
)
class Budget:
    def __init__(self, limits: ScriptLimits) -> None:
        self._limits = limits
        self._accounts: list[Account] = []
        self._batches = 0

    def new_account(self) -> Account:
        self._accounts.append(Account())
        return self._accounts[-1]

    def _is_spent(self, account: Account) -> bool:
        batches = self._limits.batches
        return batches is not None and account.given >= batches * self._limits.epochs

    def may_begin(self, account: Account) -> bool:
        """A loader that has had its share goes again only as a part of another's epoch."""
        in_progress = (
            other.open_passes and other.gave_at > account.began_at and not self._is_spent(other)
            for other in self._accounts
        )
        allowed = not self._is_spent(account) or any(in_progress)
        account.began_at = self._batches
        return allowed

    def count(self, account: Account) -> None:
        self._batches += 1
        account.given += 1
        account.gave_at = self._batches
