"""Finds the open files that the user's objects hold."""

from __future__ import annotations

import contextlib
import io
import os
from collections import Counter
from collections.abc import Mapping
from typing import Any

from pytest_dataloader.objects.graph import is_a, is_tensor, walk
from pytest_dataloader.objects.structure import leaves


def holder_of_most(roots: Mapping[str, Any]) -> str | None:
    """The container with the most open files or shared tensors in it."""
    counts: Counter[str] = Counter()
    for path, value in walk(roots):
        if is_a(value, (list, dict)) and len(value) >= 8:
            fields = [item for _, item in leaves(value, objects=False)]
            counts[path] = sum(
                is_a(item, io.IOBase) or (is_tensor(item) and item.is_shared()) for item in fields
            )
    return next((path for path, many in counts.most_common(1) if many >= 8), None)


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
        is_container = type(holder) in (list, tuple, dict)
        for _, value in leaves(holder, objects=False) if is_container else [("", holder)]:
            with contextlib.suppress(ValueError):  # It has been closed.
                if (raw := _raw_file(value)) is not None:
                    found.add(io.FileIO.fileno(raw))
    return found


def offsets(roots: Mapping[str, Any]) -> dict[str, int]:
    """The system's position in each file that the objects hold open."""
    found = {}
    for path, value in walk(roots, code=True):
        with contextlib.suppress(OSError, ValueError):
            raw = _raw_file(value)
            if raw is not None and io.FileIO.readable(raw) and io.FileIO.fileno(raw) > 2:
                found[path] = os.lseek(io.FileIO.fileno(raw), 0, os.SEEK_CUR)
    return found
