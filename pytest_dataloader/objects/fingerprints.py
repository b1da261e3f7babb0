"""Fingerprints of samples, which are equal for equal data in any process."""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Iterator
from typing import Any

import torch

from pytest_dataloader.compat import torch_internals
from pytest_dataloader.objects.graph import (
    ATOMS,
    Edge,
    is_a,
    is_array,
    is_tensor,
    safe_repr,
)
from pytest_dataloader.objects.structure import (
    MOST_FIELDS,
    is_image,
    items_of,
    leaves,
    length_of,
    parts_of,
    plain_array,
)
from pytest_dataloader.protocol.samples import Fingerprint, Fingerprints

#: A larger array is fingerprinted by this many of its elements, evenly spread.
_ELEMENTS = 4096
_ROWS = 256


def _crc(*parts: object) -> int:
    data = b"|".join(
        part if isinstance(part, bytes) else str(part).encode(errors="backslashreplace")
        for part in parts
    )
    return zlib.crc32(data) << 32 | zlib.crc32(data[::-1])


def _of_numbers(shape: tuple[int, ...], dtype: object, values: list[Any]) -> Fingerprint:
    real = [value for value in values if is_a(value, (int, float)) and abs(value) < 1e300]
    level = math.fsum(real) / len(real) if real else None
    head = ", ".join(f"{v:.6g}" if is_a(v, float) else safe_repr(v, 24) for v in values[:4])
    # hash() of floats is the same in every process, but that of NaN is its address.
    plain = len(real) == len(values)
    digest = _crc(
        shape, dtype, hash(tuple(values)) if plain and min(real, default=0) >= 0 else values
    )
    if math.prod(shape) == 1:
        return Fingerprint(digest, "number", head, level)
    return Fingerprint(digest, "array", f"[{head}{', ...' if len(values) > 4 else ''}]", level)


def _stride(size: int) -> int:
    # Odd, so that it does not fall on one column of an image.
    return 1 if size <= _ELEMENTS else size // _ELEMENTS | 1


def fingerprint(value: Any) -> Fingerprint:
    """Equal for equal data in any process. Never changes the value."""
    try:
        with torch_internals.unobserved():
            return _fingerprint(value)
    except Exception:
        return Fingerprint(0, "opaque", type(value).__name__)


def _fingerprint(value: Any) -> Fingerprint:
    if is_tensor(value):
        if torch_internals.has_own_operators(value):
            return Fingerprint(0, "opaque", type(value).__name__)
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
        value = plain_array(value)
        values = value.reshape(-1)[:: _stride(value.size)].tolist()
        if value.dtype.kind == "O":
            values = [fingerprint(item).digest for item in values]
        return _of_numbers(value.shape, value.dtype, values)
    if is_a(value, (bool, int, float, complex)):
        return _of_numbers((), "", [value])
    if is_a(value, (list, tuple)):
        values = [
            v if is_a(v, ATOMS) else fingerprint(v).digest for v in items_of(value, _ELEMENTS)
        ]
        return _of_numbers((length_of(value),), "", values)
    if is_image(value):
        # Decoding here would hide, or move, an error that belongs to the user's run.
        pixels = getattr(value, "filename", "") if getattr(value, "tile", None) else value.tobytes()
        return Fingerprint(_crc(value.size, value.mode, pixels), "array", f"image {value.size}")
    if is_a(value, (bytes, bytearray)):
        return Fingerprint(
            _crc(bytes(value[:: _stride(len(value))])), "text", safe_repr(value[:40], 40)
        )
    if type(value) in (set, frozenset):
        value = sorted(fingerprint(item).digest for item in itertools.islice(value, _ELEMENTS))
    elif not is_a(value, ATOMS) and type(value).__module__.partition(".")[0] not in _PRINTABLE:
        return Fingerprint(0, "opaque", type(value).__name__)
    return Fingerprint(_crc(value), "text", safe_repr(value, 40))


#: Modules whose objects print as their value.
_PRINTABLE = {"pathlib", "datetime", "decimal", "fractions", "uuid"}


def fingerprints_of(sample: Any, root: str = "sample") -> Fingerprints:
    return {path: fingerprint(value) for path, value in leaves(sample, root, MOST_FIELDS)}


def rows_of(sample: Any) -> list[Fingerprints]:
    """The rows of a sample whose fields all have one leading length, as a batch's do."""
    if type(sample) is list and sample and len({type(item) for item in sample}) == 1:
        if not (is_tensor(sample[0]) or is_array(sample[0]) or is_a(sample[0], list)):
            return [fingerprints_of(item, "row") for item in sample[:_ROWS]]
    columns = dict(_columns(sample, "row"))
    try:
        (length,) = {len(column) for column in columns.values()}
        rows = range(length if length <= _ROWS else 0)
        return [{path: fingerprint(part[row]) for path, part in columns.items()} for row in rows]
    except Exception:
        return []


def _columns(sample: Any, path: str) -> Iterator[Edge]:
    parts = parts_of(sample, objects=False)
    for step, item in itertools.islice(parts, MOST_FIELDS) if parts else [("", sample)]:
        if is_array(item):
            yield path + step, plain_array(item)
        elif type(item) in (torch.Tensor, list):
            yield path + step, item
        elif is_tensor(item) and not torch_internals.has_own_operators(item):
            with torch_internals.unobserved():
                column = torch.Tensor.as_subclass(item, torch.Tensor)
            yield path + step, column
