"""Finds every object that keeps a dataset or a batch from being pickled.

Each object is pickled alone, with the objects that it holds left out. So the search follows
`__getstate__` and `__reduce__` as pickle does, takes linear time and is safe from cycles.
"""

from __future__ import annotations

import collections
import pickle
import types
from collections.abc import Mapping
from multiprocessing.reduction import ForkingPickler
from typing import Any

from pytest_dataloader.compat import torch_internals
from pytest_dataloader.model.places import Frame
from pytest_dataloader.objects.exceptions import describe
from pytest_dataloader.objects.graph import (
    ATOMS,
    attributes,
    edges,
    is_a,
    is_array,
    is_tensor,
    qualified,
    safe_repr,
    type_name,
)
from pytest_dataloader.protocol.faults import Culprit

_OBJECTS = 500_000
_CULPRITS = 20
_PATH = 300
_LOCK_HOLDERS = ("multiprocessing.synchronize", "multiprocessing.queues")
_FORK_LOCK = "SemLock created in a fork context"


class _Sink:
    def write(self, data: Any) -> None:
        return


class _OneLevel(ForkingPickler):
    def __init__(self) -> None:
        super().__init__(_Sink())
        self.held: list[Any] = []
        self._started = False

    def persistent_id(self, value: Any) -> int | None:
        if not self._started:
            self._started = True
            return None
        if type(value) in ATOMS:
            return None
        self.held.append(value)
        return 0


def _try_alone(value: Any, met: Exception | None) -> tuple[list[Any], Exception | None]:
    """What pickle would go on to, and its error for this object itself."""
    pickler = _OneLevel()
    try:
        if is_tensor(value):
            # Really reducing it would copy it to shared memory.
            if value.requires_grad and not value.is_leaf:
                torch_internals.reduce_tensor(value)
        elif not (is_array(value) and not value.dtype.hasobject):
            pickler.dump(value)
    except Exception as error:
        # These may be pickled only while a process is being started, as they will be.
        allowed_at_start = type(value).__module__.startswith("multiprocessing.") and any(
            words in str(error) for words in ("through inheritance", "security reasons")
        )
        if not allowed_at_start:
            return [], error
        if _FORK_LOCK in str(met) and attributes(value).get("_is_fork_ctx"):
            return [], met
        parts = attributes(value).values() if _FORK_LOCK in str(met) else ()
        return [part for part in parts if type(part).__module__ in _LOCK_HOLDERS], None
    return pickler.held, None


def _culprit(path: str, value: Any, error: Exception) -> Culprit:
    if len(path) > _PATH:
        path = f"{path[: _PATH // 2]}...{path[-_PATH // 2 :]}"
    message = str(describe(error))
    if is_a(value, types.FunctionType):
        code = value.__code__
        defined = Frame(code.co_filename, code.co_firstlineno, value.__qualname__)
        return Culprit(path, f"function {value.__qualname__}", message, True, defined)
    kind = f"class {qualified(value)}" if is_a(value, type) else type_name(value)
    return Culprit(path, kind, message)


def find_culprits(roots: Mapping[str, Any], met: Exception | None = None) -> tuple[Culprit, ...]:
    """`met` is the error of the real pickling, which tells of faults that show only there."""
    # `names` are those that an owner gives its parts. They pass down through the nameless
    # tuples and dicts that pickle makes of the owner's state.
    queue: collections.deque[tuple[str, Any, dict[int, str] | None]]
    queue = collections.deque((path, value, None) for path, value in roots.items())
    seen: dict[int, Any] = {}
    found: list[Culprit] = []
    while queue and len(seen) < _OBJECTS and len(found) < _CULPRITS:
        path, value, names = queue.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        held, error = _try_alone(value, met)
        if error:
            found.append(_culprit(path, value, error))
        if not held:
            continue
        if names is None:
            names = {id(item): step for step, item in reversed(list(edges(value, None)))}
        elif is_a(value, dict):
            keys = {id(item): key for key, item in value.items()}
            steps = {n: f".{k}" if is_a(k, str) else f"[{safe_repr(k)}]" for n, k in keys.items()}
            names = steps | names
        if len(path) > 2 * _PATH:
            path = f"{path[:_PATH]}{path[-_PATH:]}"
        for item in held:
            step = names.get(id(item))
            is_state = step is None and type(item) in (tuple, dict, list)
            queue.append((path + (step or ""), item, names if is_state else None))
    return tuple(found)


def dumps(value: Any) -> bytes:
    """Pickles by value what plain pickle refuses, such as a lambda. For our own transfers only."""
    try:
        return pickle.dumps(value)
    except Exception:
        import cloudpickle

        return bytes(cloudpickle.dumps(value))
