"""A dataset's attributes at one moment, to learn what changes between epochs.

The trainer takes one before the callback and one after, and may undo the change as an experiment.
A value may be of the user's own subclass, so only the base classes' methods are called.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
import pickle
import sys
import types
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from pytest_dataloader.model.places import Place
from pytest_dataloader.objects import generators
from pytest_dataloader.objects.fingerprints import fingerprint
from pytest_dataloader.objects.graph import (
    ATOMS,
    attributes,
    is_a,
    is_array,
    is_tensor,
    qualified,
    safe_repr,
    walk,
)
from pytest_dataloader.protocol.samples import Attributes, Shareable

#: A snapshot is taken for every epoch, so its size is bounded.
_MOST_ATTRIBUTES = 500
#: A container is judged by this many of its items, and one inside it by fewer.
_ITEMS = 256
_ITEMS_BY_DEPTH = (_ITEMS, 16)
_SHOWN_LENGTH = 40
_INT64_LIMIT = 2**63
#: A longer list is too slow to build again from shared memory for every sample.
_SHORT_LIST = 64
#: OrderedDict comes first, because dict's methods would corrupt its order.
_CONTAINERS = (collections.OrderedDict, dict, list, tuple)
_NUMBERS = {
    "builtins.bool": "bool",
    "builtins.int": "int",
    "builtins.float": "float",
    "numpy.int64": "int",
    "numpy.float64": "float",
}
#: An array of one of these types can be a view of a tensor.
_TORCH_DTYPES = {
    "bool",
    "uint8",
    "int8",
    "int16",
    "int32",
    "int64",
    "float16",
    "float32",
    "float64",
}


class Layout(NamedTuple):
    """How a value would lie in a tensor."""

    form: str
    shape: tuple[int, ...]
    #: An array's one dtype, or the kind of each number.
    kinds: tuple[str, ...]


class Attribute(NamedTuple):
    holder: Any
    name: str
    value: Any
    digest: int
    layout: Layout | None
    #: What the value held, if `undo` is to put that back.
    saved: Any = None

    @property
    def shown(self) -> str:
        plain = type(self.value) in ATOMS or qualified(type(self.value)) in _NUMBERS
        return safe_repr(self.value, _SHOWN_LENGTH) if plain else type(self.value).__name__


def _base(value: Any) -> Any:
    return next((kind for kind in _CONTAINERS if is_a(value, kind)), None)


def _items(value: Any) -> Iterator[Any]:
    base = _base(value)
    yield from base.items(value) if is_a(value, dict) else base.__iter__(value)


def _digest(value: Any, depth: int = 0) -> int:
    if generators.is_generator(value):
        return zlib.crc32(generators.state_of(value))
    if is_a(value, ATOMS) or is_tensor(value) or is_array(value):
        return fingerprint(value).digest
    if (base := _base(value)) and depth < len(_ITEMS_BY_DEPTH):
        items = itertools.islice(_items(value), _ITEMS_BY_DEPTH[depth])
        return hash((base.__len__(value), *(_digest(item, depth + 1) for item in items)))
    # Another object's own attributes are entries of the snapshot, so only its kind counts here.
    named = value if is_a(value, (types.FunctionType, type)) else type(value)
    return zlib.crc32(named.__qualname__.encode())


def _number_kind(value: Any) -> str:
    """Empty for what is not a number that a tensor can hold."""
    kind = _NUMBERS.get(qualified(type(value)), "")
    if kind == "int" and not -_INT64_LIMIT <= value < _INT64_LIMIT:
        return ""
    return kind


def _layout(value: Any) -> Layout | None:
    if type(value) is torch.Tensor:
        dense = value.layout == torch.strided and not value.is_nested
        if dense and value.device.type == "cpu" and not value.requires_grad:
            return Layout("tensor", tuple(value.shape), (str(value.dtype),))
    elif qualified(type(value)) == "numpy.ndarray":
        if str(value.dtype) in _TORCH_DTYPES:
            return Layout("array", value.shape, (str(value.dtype),))
    elif type(value) in (list, tuple):
        kinds = tuple(map(_number_kind, value[:_ITEMS]))
        if kinds and all(kinds):
            return Layout(type(value).__name__, (len(value),), kinds)
    elif kind := _number_kind(value):
        return Layout("number", (), (kind,))
    return None


def take(roots: Mapping[str, Any], *, copies: bool = False) -> dict[str, Attribute]:
    """With `copies`, values that could change in place are copied, so that `undo` works."""
    entries: dict[str, Attribute] = {}
    for path, holder in walk(roots, stop=generators.is_generator):
        if is_tensor(holder) or generators.is_generator(holder):
            continue
        for name, value in attributes(holder).items():
            # A change to shared memory does reach the workers.
            is_shared = is_tensor(value) and torch.Tensor.is_shared(value)
            if len(entries) < _MOST_ATTRIBUTES and not is_shared:
                saved = _save(value) if copies else None
                entry = Attribute(holder, name, value, _digest(value), _layout(value), saved)
                entries[f"{path}.{name}"] = entry
    return entries


def plain_values(roots: Mapping[str, Any]) -> dict[str, Attribute]:
    """The attributes that are small enough to keep and to send, and are of no user's class."""

    def is_plain(entry: Attribute) -> bool:
        if entry.layout:
            # An array may lie in shared memory, where the workers do see the change.
            return entry.layout.form != "array" and math.prod(entry.layout.shape) <= _ITEMS
        return entry.value is None or (type(entry.value) is str and len(entry.value) <= _ITEMS)

    return {path: entry for path, entry in take(roots).items() if is_plain(entry)}


def assign(roots: Mapping[str, Any], pickled: Mapping[str, bytes]) -> None:
    for path, entry in take(roots).items():
        if path in pickled:
            object.__setattr__(entry.holder, entry.name, pickle.loads(pickled[path]))


def _save(value: Any) -> Any:
    with contextlib.suppress(Exception):
        if is_tensor(value):
            return torch.Tensor.clone(value)
        if is_array(value):
            return sys.modules["numpy"].ndarray.copy(value)
        if generators.is_generator(value):
            return generators.state_of(value)
        if is_a(value, (dict, list)):
            return list(_items(value))
    return None


def _restored(value: Any, saved: Any) -> Any:
    if saved is None:
        return value
    if generators.is_generator(value):
        generators.restore(value, saved)
    elif is_a(value, list):
        list.__setitem__(value, slice(None), saved)
    elif is_a(value, dict):
        base = _base(value)
        base.clear(value)
        for key, item in saved:
            base.__setitem__(value, key, item)
    else:
        return saved
    return value


def changed(before: Mapping[str, Attribute], after: Mapping[str, Attribute]) -> list[str]:
    return [path for path in before if path in after and before[path].digest != after[path].digest]


def undo(before: Mapping[str, Attribute], paths: list[str]) -> None:
    for path, entry in before.items():
        # What leads to a changed attribute is put back too, since it may have been replaced.
        if not any(each == path or each.startswith((f"{path}.", f"{path}[")) for each in paths):
            continue
        with contextlib.suppress(AttributeError, TypeError):
            object.__setattr__(entry.holder, entry.name, _restored(entry.value, entry.saved))


def event(
    place: Place, before: Mapping[str, Attribute], after: Mapping[str, Attribute], paths: list[str]
) -> Attributes:
    return Attributes(
        place,
        digests={path: after[path].digest for path in paths},
        shown={path: f"{before[path].shown} -> {after[path].shown}" for path in paths},
        shareable=_all_shareable(before, after, paths),
    )


def _all_shareable(
    before: Mapping[str, Attribute], after: Mapping[str, Attribute], paths: list[str]
) -> dict[str, Shareable]:
    """The changes that one shared tensor each could carry, with no value altered."""
    found = {path: _shareable(before[path], after[path]) for path in paths}
    return {path: each for path, each in found.items() if each}


def _shareable(before: Attribute, after: Attribute) -> Shareable | None:
    old, new = before.layout, after.layout
    # A holder that is replaced would bring new memory, which the workers have never seen.
    if not old or not new or before.holder is not after.holder:
        return None
    if (old.form, old.shape) != (new.form, new.shape):
        return None
    holder_class = type(after.holder).__name__
    if new.form in ("array", "tensor"):
        return Shareable(holder_class, new.form) if old == new else None
    # An int that turns into a float was meant as one. An int that stays may be an index.
    floats = all("float" in pair for pair in zip(old.kinds, new.kinds, strict=True))
    if not floats and len({*old.kinds, *new.kinds}) > 1:
        return None
    # A list that is built anew for each reader would lose a change that is made in place.
    needs_view = new.shape and (new.shape[0] > _SHORT_LIST or before.value is after.value)
    return Shareable(holder_class, "array" if needs_view else new.form, floats)
