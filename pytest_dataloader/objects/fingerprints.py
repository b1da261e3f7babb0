"""Fingerprints of samples, which are equal for equal data in any process.

The taps take them in the trainer and in workers, and the checks compare them in the controller.
Taking one must not change the sample or raise. What cannot be read safely is called opaque.
"""

from __future__ import annotations

import collections
import ctypes
import functools
import hashlib
import itertools
import math
import operator
import random
import zlib
from array import array as packed
from collections.abc import Iterator
from typing import Any

import torch

from pytest_dataloader.compat import torch_internals
from pytest_dataloader.model import changes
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

#: An array of up to so many elements is read whole. Of a larger one, about so many are read, evenly
#: spread, since every sample of a run pays for that.
_WHOLE, _SPREAD = 8192, 1024
#: Of a list or a set, the first so many items are read.
_ELEMENTS = 4096
#: A sample with more rows is not taken for a batch that the dataset made itself.
_ROWS = 256
#: A finding shows this many of an array's values, and this many characters of a value or a text.
_SHOWN_VALUES = 4
_SHOWN_VALUE_LENGTH = 24
_SHOWN_TEXT_LENGTH = 40
#: Larger numbers could overflow a sum. NaN fails the comparison with this too.
_LARGEST_SUMMED = 1e300
#: A sum in another order may move a float of 32 bits, or one of 64, by about this share.
_SINGLE_ROUNDING = 2.0**-18
_DOUBLE_ROUNDING = 2.0**-44
#: So many values tell whether floats have 32 bits, even if they have been made Python's since.
_PROBED_VALUES = 8
#: The objects of these modules print as their value.
_PRINTABLE = {"pathlib", "datetime", "decimal", "fractions", "uuid"}


def _digest(*parts: object) -> int:
    """It has 64 bits, since 32 would collide among many samples."""
    data = b"|".join(map(_as_bytes, parts))
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")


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


def _of_values(
    shape: tuple[int, ...], dtype: object, values: list[Any], brief: bool
) -> Fingerprint:
    real = _summable(values)
    # hash() of numbers is quick, and the same in every process. But that of NaN is its address,
    # and -1 and -2 have the same one.
    can_hash = len(real) == len(values) and min(real, default=0) >= 0
    digest = _digest(shape, dtype, hash(tuple(values)) if can_hash else values)
    return _of_numbers(digest, shape, None if brief else values)


def _of_numbers(digest: int, shape: tuple[int, ...], values: list[Any] | None) -> Fingerprint:
    if values is None:
        return Fingerprint(digest, "number" if math.prod(shape) == 1 else "array", "")
    real = _summable(values)
    level = math.fsum(real) / len(real) if real else None
    head = ", ".join(map(_shown, values[:_SHOWN_VALUES]))
    projected = _projected(values) if len(real) == len(values) else (None, 0.0)
    if math.prod(shape) == 1:
        return Fingerprint(digest, "number", head, level, *projected)
    if len(values) > _SHOWN_VALUES:
        head += ", ..."
    return Fingerprint(digest, "array", f"[{head}]", level, *projected)


@functools.cache
def _weights() -> list[float]:
    """With random signs, no pattern of changes cancels out."""
    draw = random.Random(0)
    return [draw.choice((-1, 1)) * draw.uniform(0.5, 1) for _ in range(_WHOLE)]


def _projected(values: list[Any]) -> tuple[float | None, float]:
    """Whole numbers, such as labels and ids, have no projection, since they must be exact."""
    if not values or type(values[0]) is not float:
        return None, 0.0
    fractions = list(itertools.islice((each for each in values if each % 1), _PROBED_VALUES))
    if not fractions:
        return None, 0.0
    is_single = packed("f", fractions).tolist() == fractions
    share = _SINGLE_ROUNDING if is_single else _DOUBLE_ROUNDING
    # Logarithms judge each value by its own size, so a large one hides no change in a small one.
    logarithms = list(map(math.log, map(abs, filter(None, values))))
    projection = math.fsum(map(operator.mul, _weights(), logarithms))
    return projection, share * math.sqrt(len(logarithms))


def _shown(value: Any) -> str:
    if is_a(value, float):
        return f"{value:.6g}"
    return safe_repr(value, _SHOWN_VALUE_LENGTH)


def _stride(size: int) -> int:
    if size <= _WHOLE:
        return 1
    # It is made odd, so that it does not fall on one column of an image.
    return (size // _SPREAD) | 1


def fingerprint(value: Any, brief: bool = False) -> Fingerprint:
    """Equal for equal data in any process. Never changes the value.

    A brief one has only the digest and the kind, which is quicker.
    """
    try:
        with torch_internals.unobserved():
            return _fingerprint(value, brief)
    except Exception:
        return _opaque(value)


def _fingerprint(value: Any, brief: bool) -> Fingerprint:
    if is_tensor(value):
        return _of_tensor(value, brief)
    if is_array(value) and not is_a(value, (str, bytes)):
        return _of_array(plain_array(value), brief)
    if is_a(value, (bool, int, float, complex)):
        return _of_values((), "", [value], brief)
    if is_a(value, (list, tuple)):
        return _of_sequence(value, brief)
    if type(value) is collections.deque:
        return _of_sequence(list(itertools.islice(value, _ELEMENTS)), brief)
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


def _of_tensor(tensor: Any, brief: bool) -> Fingerprint:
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
    # The copy's bytes are ours to read, whatever device, strides or lazy signs the tensor has.
    copy = torch.empty(len(flat), dtype=flat.dtype, device="cpu").copy_(flat)
    shape, content = tuple(tensor.shape), ctypes.string_at(copy.data_ptr(), copy.nbytes)
    return _of_numbers(_digest(shape, copy.dtype, content), shape, None if brief else copy.tolist())


def _of_array(array: Any, brief: bool) -> Fingerprint:
    flat = array.reshape(-1)[:: _stride(array.size)]
    # The bytes of other kinds hold addresses or padding.
    if array.dtype.kind in "biuf" and array.itemsize <= 8:
        digest = _digest(array.shape, array.dtype.str, flat.tobytes())
        return _of_numbers(digest, array.shape, None if brief else flat.tolist())
    values = flat.tolist()
    if array.dtype.kind == "O":
        values = [fingerprint(item).digest for item in values]
    return _of_values(array.shape, array.dtype, values, brief)


def _of_sequence(sequence: Any, brief: bool) -> Fingerprint:
    items = items_of(sequence, _ELEMENTS)
    values = [item if is_a(item, ATOMS) else fingerprint(item).digest for item in items]
    return _of_values((length_of(sequence),), "", values, brief)


def _of_image(image: Any) -> Fingerprint:
    # Decoding here would hide, or move, an error that belongs to the user's run.
    is_undecoded = getattr(image, "tile", None)
    content = getattr(image, "filename", "") if is_undecoded else zlib.crc32(image.tobytes())
    return Fingerprint(_digest(image.size, image.mode, content), "array", f"image {image.size}")


def _of_bytes(data: bytes | bytearray) -> Fingerprint:
    spread = bytes(data[:: _stride(len(data))])
    shown = safe_repr(data[:_SHOWN_TEXT_LENGTH], _SHOWN_TEXT_LENGTH)
    return Fingerprint(_digest(spread), "text", shown)


def _of_text(value: Any) -> Fingerprint:
    return Fingerprint(_digest(value), "text", safe_repr(value, _SHOWN_TEXT_LENGTH))


@changes.tap(
    "Fingerprints show silent faults. They read a sample's state, and call none of its methods.",
    test="samples_that_can_be_read_once",
    blind_spot="A caveat names a field that cannot be compared.",
)
def fingerprints_of(sample: Any, root: str = "sample", brief: bool = False) -> Fingerprints:
    return {path: fingerprint(value, brief) for path, value in leaves(sample, root, MOST_FIELDS)}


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
