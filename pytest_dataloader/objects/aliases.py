"""Finds the parts that several samples have in common: one object, or one stretch of memory.

The taps call it on samples that are on their way to `collate_fn`. It reads no element and runs
none of a value's methods. Sharing is no fault by itself, since a constant may well be shared.
"""

from __future__ import annotations

import collections
import contextlib
import enum
import itertools
import pathlib
import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pytest_dataloader.compat import torch_internals
from pytest_dataloader.objects.graph import ATOMS, Edge, is_a, is_tensor, walk
from pytest_dataloader.objects.structure import MOST_FIELDS, is_image, parts_of, plain_array

#: A buffer that is used again comes round within this many samples.
MOST_SAMPLES = 32
_DEEPEST = 4
#: These are fingerprinted in one piece, as arrays are.
_WHOLES = (bytearray, collections.deque)
#: These cannot be written to, or hold nothing that training reads.
_CONSTANTS = (enum.Enum, pathlib.PurePath)


class _Span(NamedTuple):
    """Addresses, from the first that is used to just past the last."""

    start: int
    end: int

    def overlaps(self, other: _Span) -> bool:
        return self.start < other.end and other.start < self.end


def is_ndarray(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and is_a(value, numpy.ndarray)


def _span_of(value: Any) -> _Span | None:
    """What is no array is given the address of the object itself."""
    if is_tensor(value):
        # A sparse tensor raises, since it has no one stretch of memory.
        with contextlib.suppress(Exception), torch_internals.unobserved():
            if not (torch_internals.has_own_operators(value) or value.is_meta or value.is_nested):
                size = value.element_size()
                strides = [size * stride for stride in value.stride()]
                return _strided(value.data_ptr(), value.shape, strides, size)
        return None
    if is_ndarray(value):
        array = plain_array(value)
        address, _ = array.__array_interface__["data"]
        return _strided(address, array.shape, array.strides, array.itemsize)
    return _Span(id(value), id(value) + 1)


def _strided(address: int, shape: Sequence[int], strides: Sequence[int], size: int) -> _Span | None:
    if 0 in shape:
        return None
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    back = sum(reach for reach in reaches if reach < 0)
    forward = sum(reach for reach in reaches if reach > 0)
    return _Span(address + back, address + forward + size)


def _descend(path: str, value: Any, depth: int) -> Iterator[Edge]:
    if is_tensor(value) or is_ndarray(value) or is_image(value) or is_a(value, _WHOLES):
        yield path, value
        return
    if is_a(value, (*ATOMS, *_CONSTANTS)) or callable(value):
        return
    parts: list[Edge] = []
    with contextlib.suppress(Exception):
        parts = list(itertools.islice(parts_of(value, objects=True) or (), MOST_FIELDS))
    if is_a(value, list) or (parts and not is_a(value, tuple)):
        yield path, value
    if depth < _DEEPEST:
        for step, item in parts:
            yield from _descend(path + step, item, depth + 1)


def writable_parts(sample: Any, root: str = "sample") -> dict[str, Any]:
    """Each part that can be changed in place, by its expression. A whole comes before its parts."""
    return dict(itertools.islice(_descend(root, sample, 0), MOST_FIELDS))


def shared_parts(samples: Sequence[Any], root: str = "sample") -> list[str]:
    """The expressions that lead to the same memory in two of the samples."""
    spans: dict[str, list[_Span]] = {}
    for sample in samples[:MOST_SAMPLES]:
        for path, value in writable_parts(sample, root).items():
            if span := _span_of(value):
                spans.setdefault(path, []).append(span)
    return [path for path, each in spans.items() if _any_overlap(each)]


def _any_overlap(spans: list[_Span]) -> bool:
    return any(one.overlaps(other) for one, other in itertools.pairwise(sorted(spans)))


def holder_of(part: Any, roots: Mapping[str, Any]) -> str | None:
    """The expression by which the user's own objects or code reach that memory."""
    if span := _span_of(part):
        for path, value in walk(roots, code=True):
            if (other := _span_of(value)) and other.overlaps(span):
                return path
    return None


class Buffers:
    """Remembers where a batch's arrays lie, and keeps none of them alive."""

    def __init__(self, batch: Any = None) -> None:
        self._owners: list[weakref.ref[Any]] = []
        #: The memory of tensors such as those from `from_numpy`, whose owner cannot be reached.
        self._borrowed: list[_Span] = []
        for value in writable_parts(batch).values():
            # A tensor of an unusual kind may have no storage to ask.
            with contextlib.suppress(Exception):
                self._add(value)

    def _add(self, value: Any) -> None:
        if is_ndarray(value):
            # NumPy makes the array that owns the memory the base of every view.
            base = plain_array(value).base
            self._owners.append(weakref.ref(base if is_ndarray(base) else value))
        elif is_tensor(value) and (span := _span_of(value)):
            self._owners.append(weakref.ref(torch_internals.base_of(value)))
            with torch_internals.unobserved():
                storage = value.untyped_storage()
            if not (storage.resizable() or storage.is_shared()):
                self._borrowed.append(span)

    def may_overlap(self, other: Buffers) -> bool:
        """It may be wrong in saying so, since freed memory is given out again."""
        ours = {id(owner) for each in self._owners if (owner := each()) is not None}
        if any(id(each()) in ours for each in other._owners):
            return True
        return any(one.overlaps(two) for one in self._borrowed for two in other._borrowed)
