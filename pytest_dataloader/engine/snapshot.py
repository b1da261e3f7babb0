"""A dataset's attributes at one moment, to learn what `before_epoch` changes."""

from __future__ import annotations

import contextlib
import copy
import itertools
import types
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from . import generators
from .graph import ATOMS, attributes, is_a, is_array, is_tensor, safe_repr, walk
from .structure import fingerprint

_ATTRIBUTES = 500


class Entry(NamedTuple):
    holder: Any
    name: str
    value: Any
    digest: int

    @property
    def shown(self) -> str:
        return safe_repr(self.value, 40) if is_a(self.value, ATOMS) else type(self.value).__name__


def _digest(value: Any, depth: int = 0) -> int:
    if generators.is_generator(value):
        return zlib.crc32(generators.state_of(value))
    if is_a(value, ATOMS) or is_tensor(value) or is_array(value):
        return fingerprint(value).digest
    if is_a(value, (dict, list, tuple)) and depth < 2:
        items = itertools.islice(value.items() if is_a(value, dict) else value, 256 >> 4 * depth)
        return hash((len(value), *(_digest(item, depth + 1) for item in items)))
    named = value if is_a(value, (types.FunctionType, type)) else type(value)
    return zlib.crc32(named.__qualname__.encode())


def take(roots: Mapping[str, Any], *, copies: bool = False) -> dict[str, Entry]:
    """With `copies`, values that could change in place are copied, so that `undo` works."""
    entries: dict[str, Entry] = {}
    for path, holder in walk(roots, stop=generators.is_generator):
        if is_tensor(holder) or generators.is_generator(holder):
            continue
        for name, value in attributes(holder).items():
            # A change to shared memory does reach the workers.
            if len(entries) < _ATTRIBUTES and not (is_tensor(value) and value.is_shared()):
                entry = Entry(holder, name, value, _digest(value))
                entries[f"{path}.{name}"] = entry._replace(value=_copy(value)) if copies else entry
    return entries


def _copy(value: Any) -> Any:
    with contextlib.suppress(Exception):
        if is_tensor(value):
            return value.clone()
        if generators.is_generator(value):
            return copy.deepcopy(value)
        if is_a(value, (dict, list)) or is_array(value):
            return copy.copy(value)
    return value


def changed(before: Mapping[str, Entry], after: Mapping[str, Entry]) -> list[str]:
    return [path for path in before if path in after and before[path].digest != after[path].digest]


def undo(before: Mapping[str, Entry], paths: list[str]) -> None:
    for path in paths:
        with contextlib.suppress(AttributeError, TypeError):
            object.__setattr__(before[path].holder, before[path].name, before[path].value)
