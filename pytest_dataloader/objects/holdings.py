"""Estimates which of a dataset's attributes take its memory."""

from __future__ import annotations

import collections
import contextlib
import itertools
import random
import sys
from collections.abc import Mapping
from typing import Any

from pytest_dataloader.objects.graph import (
    ATOMS,
    attributes,
    is_a,
    is_array,
    is_tensor,
    type_name,
    walk,
)
from pytest_dataloader.protocol.usage import Holding

#: A container's size is worked out from this many of its items.
_SAMPLED = 16
_CONTAINERS = (list, tuple, dict, set, collections.deque)


def _measure(value: Any, depth: int = 0) -> tuple[float, float]:
    """Estimated bytes and Python objects."""
    if is_tensor(value):
        return value.numel() * value.element_size(), 1
    if is_array(value) and not value.dtype.hasobject:
        return 0 if type(value).__name__ == "memmap" else value.nbytes, 1
    if is_a(value, ATOMS):
        return sys.getsizeof(value), 1
    if is_array(value):
        items, length, own = list(value.flat[:_SAMPLED]), value.size, value.nbytes
    elif is_a(value, (list, tuple)):
        base: Any = list if is_a(value, list) else tuple
        length, own = base.__len__(value), base.__sizeof__(value)
        # A fixed stride could fall on the entries of one worker alone.
        positions = random.Random(0).sample(range(length), min(length, 4 * _SAMPLED))
        items = [base.__getitem__(value, position) for position in positions]
    elif is_a(value, _CONTAINERS):
        length, own = len(value), sys.getsizeof(value)
        items = list(itertools.islice(value.items() if is_a(value, dict) else value, _SAMPLED))
    else:
        items = [] if callable(value) or depth == 0 else list(attributes(value).values())[:_SAMPLED]
        length, own = len(items), object.__sizeof__(value)
    if not items or depth > 3:
        return own, 1
    sizes = [_measure(item, depth + 1) for item in items]
    scale = length / len(items)
    return own + scale * sum(size for size, _ in sizes), 1 + scale * sum(n for _, n in sizes)


def _holds_data(value: Any) -> bool:
    long = is_a(value, _CONTAINERS) and len(value) > _SAMPLED
    return long or is_tensor(value) or is_array(value)


def holdings(roots: Mapping[str, Any], before: tuple[Holding, ...] = ()) -> tuple[Holding, ...]:
    """The long containers and the arrays, largest first, with their growth since `before`."""
    earlier = {holding.path: holding.bytes for holding in before}
    found = []
    for path, value in walk(roots, code=True, stop=_holds_data):
        if _holds_data(value):
            with contextlib.suppress(Exception):
                size, objects = map(int, _measure(value))
                grown = size - earlier.get(path, 0)
                found.append(Holding(path, type_name(value), size, grown, objects))
    return tuple(sorted(found, key=lambda holding: -holding.bytes))
