"""Lists what holds for a sample: each field's type, keys, dtype, shape, and whether it is finite.

A scan's reader calls it for every sample, and the controller looks for the rare values. Each
dimension is a trait of its own, so a greyscale image stands out among images of all sizes.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import sys
import zlib
from typing import Any

from pytest_dataloader.features.scan.journal import Trait
from pytest_dataloader.objects.graph import ATOMS, is_a, is_array, is_tensor
from pytest_dataloader.objects.structure import is_image, items_of, length_of, parts_of

#: These bound the work for one sample.
_DEEPEST, _MOST_ITEMS, _MOST_FIELDS = 6, 64, 512
#: A longer sequence holds many values of one kind, and is no record with a meaning for each place.
_LONGEST_RECORD = 16


def traits_of(sample: Any) -> tuple[Trait, ...]:
    """Raises what decoding a lazily opened image raises."""
    found = _Traits()
    found.visit("sample", sample, 0)
    return tuple((name, aspect, value) for (name, aspect), value in found.values.items())


class _Traits:
    def __init__(self) -> None:
        self.values: dict[tuple[str, str], str] = {}
        self._visits = 0

    def _note(self, name: str, aspect: str, value: object) -> None:
        """The items of a list share one name, and the first speaks for them."""
        self.values.setdefault((name, aspect), str(value))

    def visit(self, name: str, value: Any, depth: int) -> None:
        self._visits += 1
        if depth > _DEEPEST or self._visits > _MOST_FIELDS:
            return
        self._note(name, "type", "PIL image" if is_image(value) else type(value).__name__)
        if is_tensor(value) or is_array(value):
            # Nested and sparse tensors lack a shape, or some of the operations.
            with contextlib.suppress(RuntimeError, TypeError):
                self._visit_array(name, value)
        elif is_a(value, float):
            self._note_numbers(name, math.isfinite(value), math.isnan(value))
        elif is_image(value):
            # PIL decodes only now, so this is where a truncated file shows.
            value.load()
            self._note(name, "mode", value.mode)
            self._note_shape(name, (value.height, value.width))
        elif is_a(value, (list, tuple)) and not hasattr(type(value), "_fields"):
            self._visit_sequence(name, value, depth)
        elif not is_a(value, ATOMS):
            self._visit_record(name, value, depth)

    def _note_shape(self, name: str, shape: tuple[int, ...]) -> None:
        self._note(name, "dimensions", len(shape))
        for number, size in enumerate(shape):
            self._note(name, f"size {number} of {len(shape)}", size)

    def _note_numbers(self, name: str, are_finite: bool, has_nan: bool) -> None:
        if are_finite:
            self._note(name, "numbers", "finite")
        else:
            self.values[name, "numbers"] = "NaN" if has_nan else "an infinity"

    def _visit_array(self, name: str, array: Any) -> None:
        dtype = str(array.dtype).removeprefix("torch.")
        # numpy puts the length of a text in its dtype.
        is_text = is_array(array) and array.dtype.kind in "SU"
        self._note(name, "dtype", "text" if is_text else dtype)
        self._note_shape(name, tuple(array.shape))
        if "float" not in dtype and "complex" not in dtype:
            return
        library = sys.modules["torch" if is_tensor(array) else "numpy"]
        # A tensor's sum is far quicker than a test of each element, but it may overflow.
        is_sum_finite = is_tensor(array) and math.isfinite(abs(array.sum().item()))
        are_finite = is_sum_finite or bool(library.isfinite(array).all())
        self._note_numbers(name, are_finite, not are_finite and bool(library.isnan(array).any()))

    def _visit_sequence(self, name: str, sequence: Any, depth: int) -> None:
        length, items = length_of(sequence), items_of(sequence, _MOST_ITEMS)
        self._note(name, "length", length)
        kinds = set(map(type, items))
        if length <= _LONGEST_RECORD and (is_a(sequence, tuple) or len(kinds) > 1):
            for position, item in enumerate(items):
                self.visit(f"{name}[{position}]", item, depth + 1)
        elif kinds <= {int, float, str, bool}:
            self._visit_values(f"{name}[*]", items_of(sequence) if float in kinds else items)
        else:
            for item in items:
                self.visit(f"{name}[*]", item, depth + 1)

    def _visit_values(self, name: str, values: list[Any]) -> None:
        if floats := [value for value in values if type(value) is float]:
            self._note(name, "type", "float")
            self._note_numbers(name, all(map(math.isfinite, floats)), any(map(math.isnan, floats)))
        elif values:
            self._note(name, "type", type(values[0]).__name__)

    def _visit_record(self, name: str, record: Any, depth: int) -> None:
        if (parts := parts_of(record, objects=True)) is None:
            return
        fields = list(itertools.islice(parts, _MOST_FIELDS))
        # An object's private attributes are caches as often as data.
        fields = [(step, item) for step, item in fields if not step.startswith("._")]
        keys = "\t".join(sorted(step for step, _ in fields))
        if len(fields) > _MOST_ITEMS:
            keys = f"({len(fields)} keys, with the checksum {zlib.crc32(ascii(keys).encode()):x})"
        self._note(name, "keys", keys)
        for step, item in fields[:_MOST_ITEMS]:
            self.visit(name + step, item, depth + 1)
