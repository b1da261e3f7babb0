"""Writes a NumPy array that is mapped from a file. `data.py` calls it, in the trainer."""

from __future__ import annotations

import mmap
import os
from typing import Any

from pytest_dataloader.child.trainer.reproducer.syntax import Unwritable
from pytest_dataloader.child.trainer.reproducer.values.writer import ValueWriter


def write_map(writer: ValueWriter, array: Any) -> str | None:
    """None for a part of a map, such as one row, which may be written as any other array is."""
    whole = array
    while whole is not None and not isinstance(whole.base, mmap.mmap):
        whole = whole.base
    if whole is None:
        # A copy keeps the type, though it lies in memory.
        return None
    if not _is_on_disk(whole):
        raise Unwritable("a memory-mapped array whose file is gone or cut short")
    if array is not whole:
        return None
    arguments = [
        writer.write(os.fspath(array.filename)),
        f"dtype={str(array.dtype)!r}",
        # The script must not change the user's file, so its writes stay in memory.
        f"mode={'r' if array.mode == 'r' else 'c'!r}",
        f"offset={array.offset}",
        f"shape={array.shape}",
    ]
    if not array.flags.c_contiguous:
        arguments.append("order='F'")
    return f"{writer.imported('numpy', alias='np')}.memmap({', '.join(arguments)})"


def _is_on_disk(whole: Any) -> bool:
    """A read past the file's end would kill the trainer with SIGBUS."""
    if not (whole.filename and os.path.isfile(whole.filename)):
        return False
    return bool(os.path.getsize(whole.filename) >= whole.offset + whole.nbytes)
