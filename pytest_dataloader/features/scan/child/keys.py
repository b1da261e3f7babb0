"""Finds the indices of all of a map-style dataset's samples."""

from __future__ import annotations

import contextlib
import copy
import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils import data

from pytest_dataloader.features.scan.child.digests import Digester
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.objects import records
from pytest_dataloader.objects.graph import is_array, is_tensor

#: Keys are held in memory, and a sampler may be endless.
_MOST_KEYS = 10_000_000
_NUMBERING = (data.SequentialSampler, data.RandomSampler, data.DistributedSampler)


def keys_of(loader: Any, digester: Digester) -> tuple[list[Any] | None, bool]:
    """The keys, and whether any two of them print alike.

    There is no list if they are the numbers below `len(dataset)`. Only the sampler knows others.
    """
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
        return None, False
    drawn = _drawn(loader)
    first = list(itertools.islice(drawn, 1))
    if has_length and all(map(_is_number, first)):
        return None, False
    keys = _distinct(itertools.chain(first, drawn), digester)
    shown = {repr(records.plain_request(key, batched=False)[1]) for key in keys}
    return keys, len(shown) < len(keys)


def _distinct(drawn: Iterable[Any], digester: Digester) -> list[Any]:
    """Each key once, in an order that is the same in a resumed scan however the sampler shuffles.

    A key's `repr` may give only its length, and its `==` may look at only a part of it. So two
    keys are one only if they hold the same, and are equal too.
    """
    by_content: dict[str, list[Any]] = {}
    contents: dict[int, str] = {}
    for number, given in enumerate(drawn):
        if number == _MOST_KEYS:
            raise UsageError(
                f"the sampler gives over {_MOST_KEYS:,} keys, which a scan cannot hold"
            )
        # A sampler may fill one list anew for each request.
        is_container = type(given) in (list, dict, set) or is_array(given) or is_tensor(given)
        key = _copy_of(given) if is_container else given
        try:
            by_content.setdefault(repr(records.plain(key)), [key])
        except TypeError:
            content = digester.of(key)
            alike = by_content.setdefault(content, [])
            if contents.get(id(key), content) != content:
                raise UsageError(
                    f"the sampler changes one {type(key).__name__} and gives it again, so a scan "
                    "cannot hold its keys: give a new object each time"
                ) from None
            if id(key) not in contents and not (alike and _are_equal(alike[0], key)):
                alike.append(key)
                contents[id(key)] = content
    return [key for content in sorted(by_content) for key in by_content[content]]


def _copy_of(key: Any) -> Any:
    return key.clone() if is_tensor(key) else copy.copy(key)


def _are_equal(one: Any, other: Any) -> bool:
    with contextlib.suppress(Exception):
        return bool(one == other)
    return False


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
