"""Fingerprints of samples, which are equal for equal data in any process.

The taps take them in the trainer and in workers, and the checks compare them in the controller.
Taking one must not change the sample or raise. What cannot be read safely is called opaque.
"""

from __future__ import annotations

import collections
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
#: A sample with more rows is not taken for a batch that the dataset made itself.
_ROWS = 256
#: A finding shows this many of an array's values, and this many characters of a value or a text.
_SHOWN_VALUES = 4
_SHOWN_VALUE_LENGTH = 24
_SHOWN_TEXT_LENGTH = 40
#: Larger numbers could overflow a sum. NaN fails the comparison with this too.
_LARGEST_SUMMED = 1e300
#: The objects of these modules print as their value.
_PRINTABLE = {"pathlib", "datetime", "decimal", "fractions", "uuid"}


def _crc(*parts: object) -> int:
    """A CRC in each direction makes 64 bits, since 32 would collide among many samples."""
    data = b"|".join(map(_as_bytes, parts))
    return zlib.crc32(data) << 32 | zlib.crc32(data[::-1])


def _as_bytes(part: object) -> bytes:
    if isinstance(part, bytes):
        return part
    return str(part).encode(errors="backslashreplace")


def _summable(values: list[Any]) -> list[Any]:
    # An array's values are nearly always all plain, and this learns that with no loop in Python.
    is_plain = set(map(type, values)) in ({float}, {int}, {bool})
    if is_plain and sum(map(abs, values)) < _LARGEST_SUMMED:
        return values
    return [each for each in values if is_a(each, (int, float)) and abs(each) < _LARGEST_SUMMED]


def _of_numbers(shape: tuple[int, ...], dtype: object, values: list[Any]) -> Fingerprint:
    real = _summable(values)
    level = math.fsum(real) / len(real) if real else None
    # hash() of numbers is quick, and the same in every process. But that of NaN is its address,
    # and -1 and -2 have the same one.
    can_hash = len(real) == len(values) and min(real, default=0) >= 0
    digest = _crc(shape, dtype, hash(tuple(values)) if can_hash else values)
    head = ", ".join(map(_shown, values[:_SHOWN_VALUES]))
    if math.prod(shape) == 1:
        return Fingerprint(digest, "number", head, level)
    if len(values) > _SHOWN_VALUES:
        head += ", ..."
    return Fingerprint(digest, "array", f"[{head}]", level)


def _shown(value: Any) -> str:
    if is_a(value, float):
        return f"{value:.6g}"
    return safe_repr(value, _SHOWN_VALUE_LENGTH)


def _stride(size: int) -> int:
    if size <= _ELEMENTS:
        return 1
    # It is made odd, so that it does not fall on one column of an image.
    return (size // _ELEMENTS) | 1


def fingerprint(value: Any) -> Fingerprint:
    """Equal for equal data in any process. Never changes the value."""
    try:
        with torch_internals.unobserved():
            return _fingerprint(value)
    except Exception:
        return _opaque(value)


def _fingerprint(value: Any) -> Fingerprint:
    if is_tensor(value):
        return _of_tensor(value)
    if is_array(value) and not is_a(value, (str, bytes)):
        return _of_array(plain_array(value))
    if is_a(value, (bool, int, float, complex)):
        return _of_numbers((), "", [value])
    if is_a(value, (list, tuple)):
        return _of_sequence(value)
    if type(value) is collections.deque:
        return _of_sequence(list(itertools.islice(value, _ELEMENTS)))
    if is_image(value):
        return _of_image(value)
    if is_a(value, (bytes, bytearray)):
        return _of_bytes(value)
    if type(value) in (set, frozenset):
        # A set's order differs from process to process.
        items = itertools.islice(value, _ELEMENTS)
        return _of_text(sorted(fingerprint(item).digest for item in items))
    if is_a(value, ATOMS) or type(value).__module__.partition(".")[0] in _PRINTABLE:
        return _of_text(value)
    return _opaque(value)


def _opaque(value: Any) -> Fingerprint:
    return Fingerprint(0, "opaque", type(value).__name__)


def _of_tensor(tensor: Any) -> Fingerprint:
    if torch_internals.has_own_operators(tensor):
        return _opaque(tensor)
    # Each kind of operation costs a new process page faults, so none is done without need.
    if type(tensor) is not torch.Tensor or tensor.requires_grad:
        tensor = torch.Tensor.as_subclass(tensor, torch.Tensor).detach()
    if tensor.is_nested:
        tensor = torch.cat([part.reshape(-1) for part in tensor.unbind()])
    elif tensor.layout != torch.strided:
        tensor = tensor.to_sparse().coalesce().values()
    flat = tensor if tensor.dim() == 1 else tensor.reshape(-1)
    stride = _stride(flat.numel())
    if stride > 1:
        flat = flat[::stride]
    return _of_numbers(tuple(tensor.shape), tensor.dtype, flat.tolist())


def _of_array(array: Any) -> Fingerprint:
    values = array.reshape(-1)[:: _stride(array.size)].tolist()
    if array.dtype.kind == "O":
        values = [fingerprint(item).digest for item in values]
    return _of_numbers(array.shape, array.dtype, values)


def _of_sequence(sequence: Any) -> Fingerprint:
    items = items_of(sequence, _ELEMENTS)
    values = [item if is_a(item, ATOMS) else fingerprint(item).digest for item in items]
    return _of_numbers((length_of(sequence),), "", values)


def _of_image(image: Any) -> Fingerprint:
    # Decoding here would hide, or move, an error that belongs to the user's run.
    is_undecoded = getattr(image, "tile", None)
    content = getattr(image, "filename", "") if is_undecoded else image.tobytes()
    return Fingerprint(_crc(image.size, image.mode, content), "array", f"image {image.size}")


def _of_bytes(data: bytes | bytearray) -> Fingerprint:
    spread = bytes(data[:: _stride(len(data))])
    shown = safe_repr(data[:_SHOWN_TEXT_LENGTH], _SHOWN_TEXT_LENGTH)
    return Fingerprint(_crc(spread), "text", shown)


def _of_text(value: Any) -> Fingerprint:
    return Fingerprint(_crc(value), "text", safe_repr(value, _SHOWN_TEXT_LENGTH))


def fingerprints_of(sample: Any, root: str = "sample") -> Fingerprints:
    return {path: fingerprint(value) for path, value in leaves(sample, root, MOST_FIELDS)}


def rows_of(sample: Any) -> list[Fingerprints]:
    """The rows of a sample whose fields all have one leading length, as a batch's do."""
    if _is_list_of_rows(sample):
        return [fingerprints_of(item, "row") for item in sample[:_ROWS]]
    columns = dict(_columns(sample, "row"))
    try:
        lengths = {len(column) for column in columns.values()}
        if len(lengths) != 1 or max(lengths) > _ROWS:
            return []
        rows = range(max(lengths))
        return [{path: fingerprint(part[row]) for path, part in columns.items()} for row in rows]
    except Exception:
        # A column may have no length, as a tensor of no dimensions has none.
        return []


def _is_list_of_rows(sample: Any) -> bool:
    """A list of tensors, arrays or lists is taken for columns instead."""
    if type(sample) is not list or len({type(item) for item in sample}) != 1:
        return False
    first = sample[0]
    return not (is_tensor(first) or is_array(first) or is_a(first, list))


def _columns(sample: Any, path: str) -> Iterator[Edge]:
    parts = parts_of(sample, objects=False) or [("", sample)]
    for step, item in itertools.islice(parts, MOST_FIELDS):
        if is_array(item):
            yield path + step, plain_array(item)
        elif type(item) in (torch.Tensor, list):
            yield path + step, item
        elif is_tensor(item) and not torch_internals.has_own_operators(item):
            with torch_internals.unobserved():
                column = torch.Tensor.as_subclass(item, torch.Tensor)
            yield path + step, column
