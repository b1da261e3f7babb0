"""Keeps what we know about the user's objects beside them, since a mark on one could be seen."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

_Value = TypeVar("_Value")


class SideTable(Generic[_Value]):
    """Keeps no key alive. Unlike `WeakKeyDictionary`, it runs no `__hash__` or `__eq__` of one."""

    def __init__(self, on_death: Callable[[_Value], object] | None = None) -> None:
        self._on_death = on_death
        self._rows: dict[int, tuple[weakref.ref[Any], _Value]] = {}

    def get(self, key: Any) -> _Value | None:
        row = self._rows.get(id(key))
        return row[1] if row else None

    def put(self, key: Any, value: _Value) -> None:
        """The value must not lead back to the key."""
        number = id(key)
        self._rows[number] = weakref.ref(key, lambda _: self._remove(number)), value

    def _remove(self, number: int) -> None:
        _, value = self._rows.pop(number)
        if self._on_death:
            self._on_death(value)
