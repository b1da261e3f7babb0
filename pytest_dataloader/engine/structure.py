"""Takes samples and batches apart by their structure, whichever library made them."""

from __future__ import annotations

import itertools
import math
import sys
import zlib
from collections import UserDict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from ..model.events import Print, Prints, TensorInfo
from ..model.units import whole_pages
from . import internals
from .graph import ATOMS, Edge, attributes, is_a, is_array, is_tensor, safe_repr

_DEPTH = 8
#: A larger array is fingerprinted by this many of its elements, evenly spread.
_ELEMENTS = 4096
_FIELDS = 64
_ROWS = 256
_LONGEST = 2048


def _items(sequence: Any, most: int | None = None) -> list[Any]:
    """Of a list or a tuple, past any methods of a subclass."""
    kind: Any = list if is_a(sequence, list) else tuple
    return list(itertools.islice(kind.__iter__(sequence), most))


def length_of(value: Any) -> int:
    kind: Any = next(each for each in (list, tuple, dict, str, bytes) if is_a(value, each))
    return int(kind.__len__(value))


def _keyed(fields: Any) -> Iterable[Edge]:
    return ((f"[{safe_repr(key)}]", item) for key, item in dict.items(fields))


def _parts(value: Any, objects: bool) -> Iterable[Edge] | None:
    """Runs none of the value's own methods: one may load a field, or hand it over only once."""
    if is_a(value, ATOMS) or is_tensor(value) or is_array(value) or _is_image(value):
        return None
    if is_a(value, (list, tuple)):
        head = _items(value, 9)
        if type(names := getattr(type(value), "_fields", None)) is tuple:
            return ((f".{name}", item) for name, item in zip(names, _items(value), strict=False))
        # A long list of numbers, such as token ids, is one field.
        if len(head) > 8 and all(is_a(item, ATOMS) for item in head):
            return None
        return ((f"[{position}]", item) for position, item in enumerate(_items(value, _LONGEST)))
    if is_a(value, dict):
        return _keyed(value)
    own = attributes(value)
    if is_a(value, UserDict) and is_a(own.get("data"), dict):
        return _keyed(own["data"])
    if (graph := _graph_fields(own)) is not None:
        return graph
    is_record = is_a(value, Mapping) or (objects and not callable(value))
    return ((f".{name}", item) for name, item in own.items()) if own and is_record else None


def _graph_fields(own: dict[str, Any]) -> list[Edge] | None:
    """A PyG graph keeps its fields in stores: its own, and one for each type of node and edge."""

    def fields(store: Any) -> Iterable[tuple[str, Any]]:
        mapping = attributes(store).get("_mapping")
        return dict.items(mapping) if type(mapping) is dict else ()

    store = own.get("_store", own.get("_global_store"))
    if not type(store).__module__.startswith("torch_geometric."):
        return None
    found = [(f".{name}", item) for name, item in fields(store)]
    for stores in ("_node_store_dict", "_edge_store_dict"):
        for step, typed in _keyed(own.get(stores, {})):
            found += [(f"{step}.{name}", item) for name, item in fields(typed)]
    return found


def leaves(value: Any, path: str = "", limit: int = _LONGEST, objects: bool = True) -> list[Edge]:
    """The fields of a sample or batch, each with its expression."""
    visits = itertools.count()

    def descend(path: str, value: Any, depth: int) -> Iterator[Edge]:
        try:
            parts = _parts(value, objects) if depth < _DEPTH else None
            held = None if parts is None else list(itertools.islice(parts, limit))
        except Exception:
            held = None
        if held is None:
            yield path, value
        for step, item in held or ():
            if next(visits) < 4 * limit:
                yield from descend(path + step, item, depth + 1)

    return list(itertools.islice(descend(path, value, 0), limit))


def _is_image(value: Any) -> bool:
    module = sys.modules.get("PIL.Image")
    return module is not None and is_a(value, module.Image)


def tensors_among(fields: Iterable[Edge]) -> tuple[TensorInfo, ...]:
    """The CPU tensors. A storage that several share counts for the first."""
    with internals.unobserved():
        return _describe_tensors(list(fields))


def _describe_tensors(fields: list[Edge]) -> tuple[TensorInfo, ...]:
    found, seen = [], set()
    for path, value in fields:
        if is_tensor(value):
            try:
                if value.is_cuda or value.is_meta:
                    continue
                storage = value.untyped_storage()
                key, size = internals.storage_key(storage), value.numel() * value.element_size()
                held = 0 if key in seen else storage.nbytes()
                found.append(TensorInfo(path, tuple(value.shape), str(value.dtype), size, held))
                seen.add(key)
            except (RuntimeError, NotImplementedError):  # sparse and nested tensors
                continue
    return tuple(found)


def shared_bytes(tensors: Iterable[TensorInfo]) -> int:
    return sum(whole_pages(tensor.storage_bytes) for tensor in tensors)


def nbytes(sample: Any) -> int:
    total = 0
    for _, value in leaves(sample, limit=_FIELDS):
        if is_tensor(value):
            with internals.unobserved():
                total += value.numel() * value.element_size()
        elif is_array(value):
            total += _plain_array(value).nbytes
        elif is_a(value, (list, str, bytes)):
            total += length_of(value)
    return total


def pinned_bytes(batch: Any) -> int:
    """torch pins each tensor by itself, in a block whose size is a power of two."""
    sizes = (tensor.bytes for tensor in tensors_among(leaves(batch)))
    return sum(1 << (size - 1).bit_length() for size in sizes if size)


def _plain_array(value: Any) -> Any:
    numpy = sys.modules["numpy"]
    return numpy.asarray(value) if is_a(value, numpy.ndarray) else value


def _crc(*parts: object) -> int:
    data = b"|".join(
        part if isinstance(part, bytes) else str(part).encode(errors="backslashreplace")
        for part in parts
    )
    return zlib.crc32(data) << 32 | zlib.crc32(data[::-1])


def _of_numbers(shape: tuple[int, ...], dtype: object, values: list[Any]) -> Print:
    real = [value for value in values if is_a(value, (int, float)) and abs(value) < 1e300]
    level = math.fsum(real) / len(real) if real else None
    head = ", ".join(f"{v:.6g}" if is_a(v, float) else safe_repr(v, 24) for v in values[:4])
    # hash() of floats is the same in every process, but that of NaN is its address.
    plain = len(real) == len(values)
    digest = _crc(
        shape, dtype, hash(tuple(values)) if plain and min(real, default=0) >= 0 else values
    )
    if math.prod(shape) == 1:
        return Print(digest, "number", head, level)
    return Print(digest, "array", f"[{head}{', ...' if len(values) > 4 else ''}]", level)


def _stride(size: int) -> int:
    # Odd, so that it does not fall on one column of an image.
    return 1 if size <= _ELEMENTS else size // _ELEMENTS | 1


def fingerprint(value: Any) -> Print:
    """Equal for equal data in any process. Never changes the value."""
    try:
        with internals.unobserved():
            return _fingerprint(value)
    except Exception:
        return Print(0, "opaque", type(value).__name__)


def _fingerprint(value: Any) -> Print:
    if is_tensor(value):
        if internals.has_own_operators(value):
            return Print(0, "opaque", type(value).__name__)
        # Each kind of operation costs a new process page faults, so none is done without need.
        is_plain = type(value) is torch.Tensor and not value.requires_grad
        tensor = value if is_plain else torch.Tensor.as_subclass(value, torch.Tensor).detach()
        if tensor.is_nested:
            tensor = torch.cat([part.reshape(-1) for part in tensor.unbind()])
        elif tensor.layout != torch.strided:
            tensor = tensor.to_sparse().coalesce().values()
        flat = tensor if tensor.dim() == 1 else tensor.reshape(-1)
        if (stride := _stride(flat.numel())) > 1:
            flat = flat[::stride]
        return _of_numbers(tuple(tensor.shape), tensor.dtype, flat.tolist())
    if is_array(value) and not is_a(value, (str, bytes)):
        value = _plain_array(value)
        values = value.reshape(-1)[:: _stride(value.size)].tolist()
        if value.dtype.kind == "O":
            values = [fingerprint(item).digest for item in values]
        return _of_numbers(value.shape, value.dtype, values)
    if is_a(value, (bool, int, float, complex)):
        return _of_numbers((), "", [value])
    if is_a(value, (list, tuple)):
        values = [v if is_a(v, ATOMS) else fingerprint(v).digest for v in _items(value, _ELEMENTS)]
        return _of_numbers((length_of(value),), "", values)
    if _is_image(value):
        # Decoding here would hide, or move, an error that belongs to the user's run.
        pixels = getattr(value, "filename", "") if getattr(value, "tile", None) else value.tobytes()
        return Print(_crc(value.size, value.mode, pixels), "array", f"image {value.size}")
    if is_a(value, (bytes, bytearray)):
        return Print(_crc(bytes(value[:: _stride(len(value))])), "text", safe_repr(value[:40], 40))
    if type(value) in (set, frozenset):
        value = sorted(fingerprint(item).digest for item in itertools.islice(value, _ELEMENTS))
    elif not is_a(value, ATOMS) and type(value).__module__.partition(".")[0] not in _PRINTABLE:
        return Print(0, "opaque", type(value).__name__)
    return Print(_crc(value), "text", safe_repr(value, 40))


#: Modules whose objects print as their value.
_PRINTABLE = {"pathlib", "datetime", "decimal", "fractions", "uuid"}


def prints_of(sample: Any, root: str = "sample") -> Prints:
    return {path: fingerprint(value) for path, value in leaves(sample, root, _FIELDS)}


def rows_of(sample: Any) -> list[Prints]:
    """The rows of a sample whose fields all have one leading length, as a batch's do."""
    if type(sample) is list and sample and len({type(item) for item in sample}) == 1:
        if not (is_tensor(sample[0]) or is_array(sample[0]) or is_a(sample[0], list)):
            return [prints_of(item, "row") for item in sample[:_ROWS]]
    columns = dict(_columns(sample, "row"))
    try:
        (length,) = {len(column) for column in columns.values()}
        rows = range(length if length <= _ROWS else 0)
        return [{path: fingerprint(part[row]) for path, part in columns.items()} for row in rows]
    except Exception:
        return []


def _columns(sample: Any, path: str) -> Iterator[Edge]:
    parts = _parts(sample, objects=False)
    for step, item in itertools.islice(parts, _FIELDS) if parts else [("", sample)]:
        if is_array(item):
            yield path + step, _plain_array(item)
        elif type(item) in (torch.Tensor, list):
            yield path + step, item
        elif is_tensor(item) and not internals.has_own_operators(item):
            with internals.unobserved():
                column = torch.Tensor.as_subclass(item, torch.Tensor)
            yield path + step, column
