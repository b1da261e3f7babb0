"""Finds every object that keeps a dataset or a batch from being pickled.

Each object is pickled alone, with the objects that it holds left out. So the search follows
`__getstate__` and `__reduce__` as pickle does, takes linear time and is safe from cycles. It runs
in the trainer or a worker, once the real pickling has failed there.
"""

from __future__ import annotations

import collections
import pickle
import types
from collections.abc import Mapping
from multiprocessing.reduction import ForkingPickler
from typing import Any

from pytest_dataloader.compat import torch_internals
from pytest_dataloader.model import changes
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

#: These bound the search's time, and the length of its report.
_MOST_OBJECTS = 500_000
_MOST_CULPRITS = 20
_LONGEST_PATH = 300
_LOCK_HOLDERS = ("multiprocessing.synchronize", "multiprocessing.queues")
_FORK_LOCK = "SemLock created in a fork context"


class _Sink:
    def write(self, data: Any) -> None:
        return


class _OneLevel(ForkingPickler):
    """Pickles one object, and only lists the objects that it holds."""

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
        if not _is_pickled_only_at_start(value, error):
            return [], error
        return _search_for_fork_lock(value, met)
    return pickler.held, None


def refuses(value: Any) -> bool:
    """Whether this object itself cannot be pickled, whatever it holds."""
    return _try_alone(value, None)[1] is not None


def _is_pickled_only_at_start(value: Any, error: Exception) -> bool:
    """multiprocessing's objects may be pickled while a process is started, as they will be."""
    if not type(value).__module__.startswith("multiprocessing."):
        return False
    return "through inheritance" in str(error) or "security reasons" in str(error)


def _search_for_fork_lock(value: Any, met: Exception | None) -> tuple[list[Any], Exception | None]:
    """Even at a start, a lock that was made for fork cannot go to a spawned process."""
    if _FORK_LOCK not in str(met):
        return [], None
    state = attributes(value)
    if state.get("_is_fork_ctx"):
        return [], met
    return [part for part in state.values() if type(part).__module__ in _LOCK_HOLDERS], None


def _culprit(path: str, value: Any, error: Exception) -> Culprit:
    if len(path) > _LONGEST_PATH:
        half = _LONGEST_PATH // 2
        path = f"{path[:half]}...{path[-half:]}"
    message = str(describe(error))
    if is_a(value, types.FunctionType):
        code = value.__code__
        defined = Frame(code.co_filename, code.co_firstlineno, value.__qualname__)
        return Culprit(path, f"function {value.__qualname__}", message, True, defined)
    kind = f"class {qualified(value)}" if is_a(value, type) else type_name(value)
    return Culprit(path, kind, message)


@changes.experiment(
    "After pickling has failed, each object is pickled alone. Under `watch`, a dataset is pickled "
    "again only if that error has ended the job.",
    test="test_every_unpicklable_object_is_named",
)
def find_culprits(roots: Mapping[str, Any], met: Exception | None = None) -> tuple[Culprit, ...]:
    """`met` is the error of the real pickling, which tells of faults that show only there."""
    # `names` are those that an owner gives its parts. They pass down through the nameless
    # tuples and dicts that pickle makes of the owner's state.
    queue: collections.deque[tuple[str, Any, dict[int, str] | None]]
    queue = collections.deque((path, value, None) for path, value in roots.items())
    seen: dict[int, Any] = {}
    found: list[Culprit] = []
    while queue and len(seen) < _MOST_OBJECTS and len(found) < _MOST_CULPRITS:
        path, value, names = queue.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        held, error = _try_alone(value, met)
        if error:
            found.append(_culprit(path, value, error))
        if not held:
            continue
        names = _names_within(value, names)
        if len(path) > 2 * _LONGEST_PATH:
            # Only the ends are shown, and a long chain of objects must not take quadratic time.
            path = path[:_LONGEST_PATH] + path[-_LONGEST_PATH:]
        for item in held:
            step = names.get(id(item))
            is_state = step is None and type(item) in (tuple, dict, list)
            queue.append((path + (step or ""), item, names if is_state else None))
    return tuple(found)


def _names_within(value: Any, from_owner: dict[int, str] | None) -> dict[int, str]:
    """The step to each object that the value holds, by the object's id."""
    if from_owner is None:
        # They are reversed so that an object with several names gets the first.
        return {id(item): step for step, item in reversed(list(edges(value, None)))}
    if not is_a(value, dict):
        return from_owner
    # This dict is its owner's state, so a key that is text is the name of an attribute.
    steps = {}
    for key, item in value.items():
        steps[id(item)] = f".{key}" if is_a(key, str) else f"[{safe_repr(key)}]"
    return steps | from_owner


def dumps(value: Any) -> bytes:
    """Pickles by value what plain pickle refuses, such as a lambda. For our own transfers only."""
    try:
        return pickle.dumps(value)
    except Exception:
        import cloudpickle

        return bytes(cloudpickle.dumps(value))
