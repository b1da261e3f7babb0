"""Finds the indices of all of a map-style dataset's samples."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator
from typing import Any

from torch.utils import data

from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.objects import indices

#: Keys are held in memory, and a sampler may be endless.
_MOST_KEYS = 10_000_000
_NUMBERING = (data.SequentialSampler, data.RandomSampler, data.DistributedSampler)


def keys_of(loader: Any) -> list[Any] | None:
    """None if they are the numbers below `len(dataset)`. Any others only the sampler knows."""
    has_length = hasattr(type(loader.dataset), "__len__")
    is_plain = type(loader.batch_sampler) in (type(None), data.BatchSampler)
    sampler = (
        loader.batch_sampler.sampler
        if is_plain and loader.batch_sampler is not None
        else loader.sampler
    )
    if is_plain and type(sampler) in _NUMBERING:
        if not has_length:
            raise UsageError(
                f"{type(loader.dataset).__name__} has no __len__, so a scan cannot know its "
                "indices: give it one, or scan a loader whose sampler lists them"
            )
        return None
    drawn = _drawn(loader)
    first = list(itertools.islice(drawn, 1))
    if has_length and all(map(_is_number, first)):
        return None
    keys = {}
    for number, key in enumerate(itertools.chain(first, drawn)):
        if number == _MOST_KEYS:
            raise UsageError(
                f"the sampler gives over {_MOST_KEYS:,} keys, which a scan cannot hold"
            )
        keys[_name_of(key)] = key
    # The order must be the same in a resumed scan, however the sampler shuffles.
    return [keys[name] for name in sorted(keys)]


def _drawn(loader: Any) -> Iterator[Any]:
    if loader.batch_sampler is None:
        yield from loader.sampler
    else:
        yield from itertools.chain.from_iterable(loader.batch_sampler)


def _is_number(key: Any) -> bool:
    try:
        operator.index(key)
    except TypeError:
        return False
    return True


def _name_of(key: Any) -> str:
    try:
        return repr(indices.plain(key))
    except TypeError:
        return repr(key)
