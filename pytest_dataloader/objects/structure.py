"""Takes samples and batches apart by their structure, whichever library made them.

The taps call it, in the trainer and in workers, on values that are on their way to the user's loop.
It must leave them as they are, and its work is bounded however large they are.
"""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections import UserDict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pytest_dataloader.compat import torch_internals
from pytest_dataloader.model.units import whole_pages
from pytest_dataloader.objects.graph import (
    ATOMS,
    Edge,
    attributes,
    is_a,
    is_array,
    is_tensor,
    safe_repr,
)
from pytest_dataloader.protocol.usage import TensorInfo

#: What lies deeper counts as one field. This also ends the descent into a cycle.
_DEEPEST = 8
#: A sample is taken apart for each index, so fewer of its fields are read than of a batch's.
MOST_FIELDS = 64
_MOST_LEAVES = 2048
#: Empty containers give no leaves, so the values that are visited have a bound of their own.
_VISITS_PER_LEAF = 4
#: A list that starts with this many plain values, such as token ids, is one field.
_LONG_RUN = 9


def items_of(sequence: Any, most: int | None = None) -> list[Any]:
    """Of a list or a tuple, past any methods of a subclass."""
    kind: Any = list if is_a(sequence, list) else tuple
    return list(itertools.islice(kind.__iter__(sequence), most))


def length_of(value: Any) -> int:
    kind: Any = next(each for each in (list, tuple, dict, str, bytes) if is_a(value, each))
    return int(kind.__len__(value))


def _keyed(fields: Any) -> Iterable[Edge]:
    return ((f"[{safe_repr(key)}]", item) for key, item in dict.items(fields))


def _named(fields: Iterable[tuple[str, Any]]) -> Iterable[Edge]:
    return ((f".{name}", item) for name, item in fields)


def parts_of(value: Any, objects: bool) -> Iterable[Edge] | None:
    """Runs none of the value's own methods: one may load a field, or hand it over only once."""
    if is_a(value, ATOMS) or is_tensor(value) or is_array(value) or is_image(value):
        return None
    if is_a(value, (list, tuple)):
        return _sequence_parts(value)
    if is_a(value, dict):
        return _keyed(value)
    own = attributes(value)
    if is_a(value, UserDict) and is_a(own.get("data"), dict):
        return _keyed(own["data"])
    if (graph := _graph_fields(own)) is not None:
        return graph
    is_record = is_a(value, Mapping) or (objects and not callable(value))
    if own and is_record:
        return _named(own.items())
    return None


def _sequence_parts(sequence: Any) -> Iterable[Edge] | None:
    names = getattr(type(sequence), "_fields", None)
    if type(names) is tuple:
        return _named(zip(names, items_of(sequence), strict=False))
    head = items_of(sequence, _LONG_RUN)
    if len(head) == _LONG_RUN and all(is_a(item, ATOMS) for item in head):
        return None
    items = items_of(sequence, _MOST_LEAVES)
    return ((f"[{position}]", item) for position, item in enumerate(items))


def _graph_fields(own: dict[str, Any]) -> list[Edge] | None:
    """A PyG graph keeps its fields in stores: its own, and one for each type of node and edge."""

    def fields(store: Any) -> Iterable[tuple[str, Any]]:
        mapping = attributes(store).get("_mapping")
        return dict.items(mapping) if type(mapping) is dict else ()

    store = own.get("_store", own.get("_global_store"))
    if not type(store).__module__.startswith("torch_geometric."):
        return None
    found = list(_named(fields(store)))
    for stores in ("_node_store_dict", "_edge_store_dict"):
        for step, typed in _keyed(own.get(stores, {})):
            found += [(f"{step}.{name}", item) for name, item in fields(typed)]
    return found


def leaves(
    value: Any, path: str = "", limit: int = _MOST_LEAVES, objects: bool = True
) -> list[Edge]:
    """The fields of a sample or batch, each with its expression."""
    visits = itertools.count()

    def descend(path: str, value: Any, depth: int) -> Iterator[Edge]:
        parts = _first_parts(value, objects, limit) if depth < _DEEPEST else None
        if parts is None:
            yield path, value
            return
        for step, item in parts:
            if next(visits) < _VISITS_PER_LEAF * limit:
                yield from descend(path + step, item, depth + 1)

    return list(itertools.islice(descend(path, value, 0), limit))


def _first_parts(value: Any, objects: bool, limit: int) -> list[Edge] | None:
    """None for a leaf. A value that cannot be taken apart is one, and must not stop the run."""
    with contextlib.suppress(Exception):
        parts = parts_of(value, objects)
        if parts is not None:
            return list(itertools.islice(parts, limit))
    return None


def is_image(value: Any) -> bool:
    module = sys.modules.get("PIL.Image")
    return module is not None and is_a(value, module.Image)


def tensors_among(fields: Iterable[Edge]) -> tuple[TensorInfo, ...]:
    """The CPU tensors. A storage that several share counts for the first."""
    with torch_internals.unobserved():
        return _describe_tensors(list(fields))


def _describe_tensors(fields: list[Edge]) -> tuple[TensorInfo, ...]:
    found, seen = [], set()
    for path, value in fields:
        if not is_tensor(value):
            continue
        # Sparse and nested tensors raise, since they have no one storage or shape.
        with contextlib.suppress(RuntimeError, NotImplementedError):
            if value.is_cuda or value.is_meta:
                continue
            storage = value.untyped_storage()
            key = torch_internals.storage_key(storage)
            size = value.numel() * value.element_size()
            held = 0 if key in seen else storage.nbytes()
            found.append(TensorInfo(path, tuple(value.shape), str(value.dtype), size, held))
            seen.add(key)
    return tuple(found)


def shared_bytes(tensors: Iterable[TensorInfo]) -> int:
    return sum(whole_pages(tensor.storage_bytes) for tensor in tensors)


def nbytes(sample: Any) -> int:
    total = 0
    for _, value in leaves(sample, limit=MOST_FIELDS):
        if is_tensor(value):
            with torch_internals.unobserved():
                total += value.numel() * value.element_size()
        elif is_array(value):
            total += plain_array(value).nbytes
        elif is_a(value, (list, str, bytes)):
            total += length_of(value)
    return total


def pinned_bytes(batch: Any) -> int:
    """torch pins each tensor by itself, in a block whose size is a power of two."""
    sizes = (tensor.bytes for tensor in tensors_among(leaves(batch)))
    return sum(1 << (size - 1).bit_length() for size in sizes if size)


def plain_array(value: Any) -> Any:
    numpy = sys.modules["numpy"]
    return numpy.asarray(value) if is_a(value, numpy.ndarray) else value
