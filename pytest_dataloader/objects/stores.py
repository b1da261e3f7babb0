"""Finds the lists, dicts and arrays that may hold a dataset's records, and fingerprints some.

The trainer calls it between the passes of an experiment. It runs none of the user's code.
"""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import Dataset

from pytest_dataloader.compat import torch_internals
from pytest_dataloader.objects import records
from pytest_dataloader.objects.aliases import is_ndarray
from pytest_dataloader.objects.fingerprints import fingerprint
from pytest_dataloader.objects.graph import Edge, is_a, is_tensor, safe_repr, walk
from pytest_dataloader.objects.structure import (
    MOST_FIELDS,
    items_of,
    leaves,
    length_of,
    plain_array,
)
from pytest_dataloader.protocol.samples import Store, StoredField, StoredRecord

_MOST_STORES = 64
#: An index may be mapped in ways that cannot be followed, so the first records are also read.
_FIRST_RECORDS = 64
#: A container this short may hold parts, such as columns or splits, and so is searched for stores.
_MOST_PARTS = 8
#: Sorting more elements than this would take seconds.
_MOST_SORTED = 2**22
_LONGEST_KEY = 200


def _length(value: Any) -> int | None:
    """None for what is no store."""
    if is_a(value, (list, tuple, dict)):
        return length_of(value)
    if is_ndarray(value) or (is_tensor(value) and not torch_internals.has_own_operators(value)):
        # An array of no dimensions has no length.
        with contextlib.suppress(TypeError, RuntimeError):
            return len(_plain(value))
    return None


def _plain(array: Any) -> Any:
    if is_tensor(array):
        return torch.Tensor.as_subclass(array, torch.Tensor).detach()
    return plain_array(array)


def _item(store: Any, key: Any) -> Any:
    """None if there is no such record."""
    with contextlib.suppress(LookupError, TypeError, RuntimeError):
        if is_a(store, dict):
            return dict.get(store, key)
        for kind in (list, tuple):
            if is_a(store, kind):
                return kind.__getitem__(store, key)
        return _plain(store)[key] if type(key) is int else None
    return None


def _first_keys(store: Any) -> list[Any]:
    if is_a(store, dict):
        keys = itertools.islice(dict.keys(store), _FIRST_RECORDS)
        return [key for key in keys if type(key) in (int, str)]
    return list(range(_FIRST_RECORDS))


def _holds_records(value: Any) -> bool:
    if (_length(value) or 0) <= _MOST_PARTS:
        return False
    return not any(is_a(_item(value, key), Dataset) for key in _first_keys(value)[:1])


def find(roots: Mapping[str, Any]) -> list[Edge]:
    with torch_internals.unobserved():
        found = walk(roots, code=True, stop=_holds_records)
        stores = ((path, value) for path, value in found if _length(value) is not None)
        return list(itertools.islice(stores, _MOST_STORES))


def read(stores: Sequence[Edge], dataset: Any, indices: Sequence[Any]) -> dict[str, Store]:
    """`indices` are those that each pass reads."""
    plain = [index for index in indices if type(index) in (int, str)]
    by_owner: dict[str, list[Any]] = {}
    for owner, index in (records.innermost(dataset, each) for each in plain):
        by_owner.setdefault(f"{owner}.", []).append(index)
    with torch_internals.unobserved():
        # A list of ids often stands between an index and its record.
        looked_up = (_item(store, index) for _, store in stores for index in plain)
        ids = [key for key in looked_up if type(key) in (int, str)]
        read = {}
        for path, store in stores:
            own = next((own for owner, own in by_owner.items() if path.startswith(owner)), plain)
            read[path] = _read_store(store, own, ids)
        return read


def _read_store(store: Any, indices: Sequence[Any], ids: Sequence[Any]) -> Store:
    length, is_array = _length(store) or 0, not is_a(store, (list, tuple, dict))
    keys = {*indices, *ids}
    found = {}
    for key in dict.fromkeys([*indices, *ids, *_first_keys(store)]):
        record = _item(store, key)
        if record is not None and not is_a(record, Dataset):
            identity = None if is_array else id(record)
            fields = dict(_fields(record))
            found[safe_repr(key, _LONGEST_KEY)] = StoredRecord(identity, key in keys, fields)
    content = _content(store) if is_array else None
    return Store(id(store), length, length >= len(set(indices)), content, found)


def _fields(record: Any) -> Iterator[tuple[str, StoredField]]:
    for path, value in leaves(record, limit=MOST_FIELDS):
        yield path, StoredField(fingerprint(value), _content(value))


def _content(value: Any) -> int:
    """An array that cannot be sorted gets 0, so that any change to it may be a change of order."""
    if is_a(value, (list, tuple)):
        return sum(fingerprint(item).digest for item in items_of(value, _MOST_SORTED // 1024))
    if not (is_tensor(value) or is_ndarray(value)):
        return fingerprint(value).digest
    with contextlib.suppress(Exception):
        array = _plain(value)
        if is_tensor(array) and array.numel() <= _MOST_SORTED:
            return fingerprint(array.reshape(-1).sort().values).digest
        if is_ndarray(array) and array.size <= _MOST_SORTED:
            return fingerprint(sys.modules["numpy"].sort(array, axis=None)).digest
    return 0
