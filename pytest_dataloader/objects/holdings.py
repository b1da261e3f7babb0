"""Estimates which of a dataset's attributes take its memory.

It runs beside the dataset, in the trainer or a worker. Reading a Python object writes its reference
count, which copies its page in a forked worker, so only a few items of each container are read.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import random
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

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
#: Lists and tuples hold most datasets' rows, and can be sampled anywhere, so more are read.
_SAMPLED_ROWS = 4 * _SAMPLED
#: The contents of what lies deeper are not counted, since each level multiplies the work.
_DEEPEST = 3
_CONTAINERS = (list, tuple, dict, set, collections.deque)


class _Sample(NamedTuple):
    """Some of what a value holds, out of `length` in all."""

    items: list[Any]
    length: int
    own_bytes: int


def _measure(value: Any, depth: int = 0) -> tuple[float, float]:
    """Estimated bytes and Python objects."""
    if is_tensor(value):
        return value.numel() * value.element_size(), 1
    if is_array(value) and not value.dtype.hasobject:
        is_on_disk = type(value).__name__ == "memmap"
        return (0 if is_on_disk else value.nbytes), 1
    if is_a(value, ATOMS):
        return sys.getsizeof(value), 1
    sample = _sample_of(value, depth)
    if not sample.items or depth > _DEEPEST:
        return sample.own_bytes, 1
    measured = [_measure(item, depth + 1) for item in sample.items]
    scale = sample.length / len(sample.items)
    item_bytes = scale * sum(size for size, _ in measured)
    item_objects = scale * sum(objects for _, objects in measured)
    return sample.own_bytes + item_bytes, 1 + item_objects


def _base_of(value: Any) -> Any:
    """The built-in container whose methods are called, so that none of a subclass's run."""
    return next((kind for kind in _CONTAINERS if is_a(value, kind)), None)


def _sample_of(value: Any, depth: int) -> _Sample:
    if is_array(value):
        return _Sample(list(value.flat[:_SAMPLED]), value.size, value.nbytes)
    base = _base_of(value)
    if base in (list, tuple):
        length = base.__len__(value)
        # A fixed stride could fall on the entries of one worker alone.
        positions = random.Random(0).sample(range(length), min(length, _SAMPLED_ROWS))
        items = [base.__getitem__(value, position) for position in positions]
        return _Sample(items, length, base.__sizeof__(value))
    if base:
        entries = dict.items(value) if base is dict else base.__iter__(value)
        items = list(itertools.islice(entries, _SAMPLED))
        return _Sample(items, base.__len__(value), base.__sizeof__(value))
    items = []
    if depth and not callable(value):
        items = list(attributes(value).values())[:_SAMPLED]
    return _Sample(items, len(items), object.__sizeof__(value))


def _holds_data(value: Any) -> bool:
    base = _base_of(value)
    long = base is not None and base.__len__(value) > _SAMPLED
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
