"""What a worker gets from the training process in one start method, and not in the other.

A fork inherits handles that it should not use. A spawned worker gets a pickled copy of the objects,
and none of the globals and class attributes that were set at run time. Only experiments call this,
since pickling runs the user's code.
"""

from __future__ import annotations

import contextlib
import logging
import pickle
import socket
import threading
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pytest_dataloader.model.origins import origin_of
from pytest_dataloader.objects import open_files, pickles, snapshot
from pytest_dataloader.objects.graph import (
    ATOMS,
    attributes,
    functions_of,
    is_a,
    is_array,
    is_tensor,
    is_users,
    walk,
)

_CONTAINERS = (dict, list, tuple, set, frozenset)
_LOCK = type(threading.Lock())
#: The values travel with an experiment's plan, so a larger one is left out.
_LARGEST_VALUE = 2**22
_UNORDERED = {"hash", "set", "frozenset"}


def handles(roots: Mapping[str, Any]) -> list[str]:
    """The open files, connections, threads and held locks, each by the object that owns it."""
    objects = dict(walk(roots, code=True, stop=lambda value: is_a(value, logging.Logger)))
    found = [path for path, value in objects.items() if _is_handle(value)]
    libraries = [
        path for path, value in objects.items() if path not in roots and _is_of_a_library(value)
    ]

    def owner(path: str) -> str:
        """The user cannot open a part of a library's object again, only all of that object."""
        return next((each for each in libraries if path.startswith((f"{each}.", f"{each}["))), path)

    return list(dict.fromkeys(map(owner, [*open_files.offsets(roots), *found])))


def _is_of_the_user(value: Any) -> bool:
    kind: type = type(value)
    return is_users(kind)


def _is_of_a_library(value: Any) -> bool:
    kind = type(value)
    # torch's wrappers, such as Subset, only lead on to the user's objects.
    is_wrapper = kind.__module__.partition(".")[0] in ("builtins", "collections", "torch")
    return not (is_wrapper or _is_of_the_user(value) or callable(value))


def _is_handle(value: Any) -> bool:
    if is_a(value, threading.Thread):
        return bool(value.is_alive())
    if is_a(value, _LOCK):
        return bool(value.locked())
    if is_a(value, socket.socket):
        return bool(value.fileno() >= 0)
    # Native objects that stand for something of the system's refuse to be pickled.
    is_pythons = type(value).__module__ in ("builtins", "_thread", "_io", "weakref", "_weakrefset")
    return not (is_pythons or _is_of_the_user(value)) and pickles.refuses(value)


class Copy(NamedTuple):
    roots: dict[str, Any]
    #: The attributes whose copies differ from their originals.
    changed: list[str]
    #: Those whose content cannot be seen from Python.
    opaque: list[str]


def pickled_copy(roots: Mapping[str, Any], originals: Sequence[str]) -> Copy:
    """The objects as a spawned worker gets them, but with these attributes swapped back."""
    copies = pickle.loads(pickle.dumps(dict(roots)))
    before, after = snapshot.take(roots), snapshot.take(copies)
    holders = dict(walk(copies))
    changed, opaque = [], []
    for path, entry in before.items():
        holder = holders.get(path.removesuffix(f".{entry.name}"))
        if holder is None:
            continue
        if path in originals:
            object.__setattr__(holder, entry.name, entry.value)
        if path not in after or after[path].digest != entry.digest:
            changed.append(path)
        elif not (_is_plain(entry.value) or _is_of_the_user(entry.value)):
            opaque.append(path)
    return Copy(copies, changed, opaque)


def _is_plain(value: Any) -> bool:
    return type(value) in (*ATOMS, *_CONTAINERS) or is_tensor(value) or is_array(value)


# Globals and class attributes that the user's code reads.


class _Variable(NamedTuple):
    #: A module's namespace, or a class.
    home: Any
    name: str

    @property
    def value(self) -> Any:
        return (self.home if type(self.home) is dict else vars(self.home))[self.name]

    def assign(self, value: Any) -> None:
        if type(self.home) is dict:
            self.home[self.name] = value
        else:
            setattr(self.home, self.name, value)


def _names_in(code: types.CodeType) -> set[str]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*map(_names_in, inner))


def _users_functions(objects: Sequence[Any]) -> list[types.FunctionType]:
    functions = dict.fromkeys(each for value in objects for each in functions_of(value))
    return [each for each in functions if origin_of(each.__code__.co_filename) == "user"]


def _is_users_module(value: Any) -> bool:
    file = attributes(value).get("__file__") if is_a(value, types.ModuleType) else None
    return isinstance(file, str) and origin_of(file) == "user"


def _variables(roots: Mapping[str, Any]) -> Iterator[tuple[str, _Variable]]:
    """By a name that is the same in the training process and in a spawned worker."""
    objects = [value for _, value in walk(roots, code=True)]
    kinds = {type(value) for value in objects}
    used: set[str] = set()
    for function in _users_functions(objects):
        names = _names_in(function.__code__)
        used |= names
        own = function.__globals__
        modules = [vars(own[name]) for name in names if _is_users_module(own.get(name))]
        for namespace in [own, *modules]:
            module = namespace.get("__name__", "").replace("__mp_main__", "__main__")
            for name in names & namespace.keys():
                if is_a(namespace[name], type):
                    kinds.add(namespace[name])
                yield f"{module}.{name}", _Variable(namespace, name)
    for kind in filter(is_users, {base for each in kinds for base in each.__mro__}):
        for name in used & vars(kind).keys():
            yield f"{kind.__qualname__}.{name}", _Variable(kind, name)


def _pickled(variable: _Variable) -> bytes | None:
    if not variable.name.startswith("__"):
        # Modules, properties and handles refuse, each with an error of its own.
        with contextlib.suppress(Exception):
            pickled = pickle.dumps(variable.value)
            return pickled if len(pickled) <= _LARGEST_VALUE else None
    return None


def variables(roots: Mapping[str, Any]) -> dict[str, bytes]:
    pickled = {name: _pickled(variable) for name, variable in _variables(roots)}
    return {name: value for name, value in pickled.items() if value}


def assign_variables(roots: Mapping[str, Any], values: Mapping[str, bytes]) -> list[str]:
    """Returns the names of those that had another value."""
    changed = []
    for name, variable in dict(_variables(roots)).items():
        if name in values and _pickled(variable) != values[name]:
            value = pickle.loads(values[name])
            # Equal values may have unequal pickles, as sets do.
            if pickle.dumps(value) != _pickled(variable) and not _is_equal_set(value, variable):
                variable.assign(value)
                changed.append(name)
    return sorted(changed)


def _is_equal_set(value: Any, variable: _Variable) -> bool:
    return (
        type(value) in (set, frozenset)
        and type(variable.value) is type(value)
        and (value == variable.value)
    )


def depends_on_hashes(roots: Mapping[str, Any]) -> bool:
    """Whether the objects hold a set, or their code makes one or calls `hash`."""
    objects = [value for _, value in walk(roots, code=True)]
    return any(is_a(value, (set, frozenset)) for value in objects) or any(
        _UNORDERED & _names_in(function.__code__) for function in _users_functions(objects)
    )
