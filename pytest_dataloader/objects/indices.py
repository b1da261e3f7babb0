"""Turns a sampler's indices into plain data."""

from __future__ import annotations

import operator
from typing import Any

from pytest_dataloader.objects.graph import is_a, is_array, is_tensor, safe_repr


def plain(index: Any, depth: int = 0) -> Any:
    """The index in builtin types. Raises TypeError if it has no such form."""
    if type(index) in (int, str, float, bool):
        return index
    if is_tensor(index) or is_array(index):
        return index.tolist()
    if type(index) in (list, tuple) and depth < 4:
        return type(index)(plain(item, depth + 1) for item in index)
    return str(index) if is_a(index, str) else operator.index(index)


def plain_request(request: Any, batched: bool) -> tuple[Any, tuple[Any, ...]]:
    """A sampler's request in builtin types, or None; and its indices, for showing."""
    try:
        copy = plain(request)
        return copy, tuple(copy) if batched else (copy,)
    except TypeError:
        many = batched and is_a(request, (list, tuple, range))
        items = list(request) if many else [request]
        if all(type(item) is int for item in items):
            return items, tuple(items)
        return None, tuple(safe_repr(item) for item in items)
