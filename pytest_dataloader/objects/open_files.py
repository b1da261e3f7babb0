"""Finds the open files that the user's objects hold.

It is called in the trainer and in workers. It must not read from a file or move its position.
"""

from __future__ import annotations

import contextlib
import io
import os
from collections import Counter
from collections.abc import Mapping
from typing import Any

from pytest_dataloader.objects.graph import is_a, is_tensor, walk
from pytest_dataloader.objects.structure import leaves, length_of

#: A container with fewer open files is not what uses up the descriptors.
_MANY = 8
#: The descriptors up to this one are the standard streams, which every process shares.
_STDERR = 2


def holder_of_most(roots: Mapping[str, Any]) -> str | None:
    """The container with the most open files or shared tensors in it."""
    counts: Counter[str] = Counter()
    for path, value in walk(roots):
        if is_a(value, (list, dict)) and length_of(value) >= _MANY:
            counts[path] = sum(_takes_descriptor(item) for _, item in leaves(value, objects=False))
    for path, descriptors in counts.most_common(1):
        if descriptors >= _MANY:
            return path
    return None


def _takes_descriptor(value: Any) -> bool:
    return is_a(value, io.IOBase) or (is_tensor(value) and value.is_shared())


def _raw_file(value: Any) -> Any:
    """The system's file under a built-in file object. Asking any other would run its code."""
    if type(value) is io.TextIOWrapper:
        value = value.buffer
    if type(value) in (io.BufferedReader, io.BufferedRandom):
        value = value.raw
    return value if is_a(value, io.FileIO) else None


def held_by(source: Any) -> set[int]:
    """The descriptors of the files that these objects keep open."""
    found = set()
    for _, holder in walk({"source": source}):
        values = [holder]
        # The walk reads only the start of a long container.
        if type(holder) in (list, tuple, dict):
            values = [value for _, value in leaves(holder, objects=False)]
        for value in values:
            # A file that has been closed raises.
            with contextlib.suppress(ValueError):
                if (raw := _raw_file(value)) is not None:
                    found.add(io.FileIO.fileno(raw))
    return found


def offsets(roots: Mapping[str, Any]) -> dict[str, int]:
    """The system's position in each file that the objects hold open."""
    found = {}
    for path, value in walk(roots, code=True):
        with contextlib.suppress(OSError, ValueError):
            raw = _raw_file(value)
            if raw is not None and io.FileIO.readable(raw) and io.FileIO.fileno(raw) > _STDERR:
                found[path] = os.lseek(io.FileIO.fileno(raw), 0, os.SEEK_CUR)
    return found
