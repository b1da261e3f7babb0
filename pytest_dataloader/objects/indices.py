"""Turns a sampler's indices into plain data.

The taps call it, in the trainer and in workers. The result goes to the controller, which may send
it back for a replay, so it must hold none of the user's classes.
"""

from __future__ import annotations

import operator
from typing import Any

from pytest_dataloader.objects.graph import is_a, is_array, is_tensor, safe_repr

#: No real index is nested deeper. This also stops at a list that holds itself.
_DEEPEST = 4


def plain(index: Any, depth: int = 0) -> Any:
    """The index in builtin types. Raises TypeError if it has no such form."""
    if type(index) in (int, str, float, bool):
        return index
    if is_tensor(index) or is_array(index):
        return index.tolist()
    if type(index) in (list, tuple) and depth < _DEEPEST:
        return type(index)(plain(item, depth + 1) for item in index)
    if is_a(index, str):
        return str(index)
    return operator.index(index)


def plain_request(request: Any, batched: bool) -> tuple[Any, tuple[Any, ...]]:
    """A sampler's request in builtin types, or None; and its indices, for showing."""
    try:
        copy = plain(request)
        return copy, tuple(copy) if batched else (copy,)
    except TypeError:
        is_batch = batched and is_a(request, (list, tuple, range))
        items = list(request) if is_batch else [request]
        if all(type(item) is int for item in items):
            return items, tuple(items)
        return None, tuple(safe_repr(item) for item in items)
