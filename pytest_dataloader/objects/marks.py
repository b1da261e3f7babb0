"""Digests that tell a dataset from another of the same class and length, for a scan's journal.

The trainer takes them. They must be the same each time that one dataset is built, so only what
says which samples it holds is used: the lists with an item for each sample, and the paths.
"""

from __future__ import annotations

import contextlib
import os
import pathlib
import sys
import zlib
from collections.abc import Iterator
from typing import Any

from pytest_dataloader.objects.fingerprints import fingerprints_of
from pytest_dataloader.objects.graph import attributes, is_a, is_array, is_tensor, walk

#: Of a list that holds more than texts, this many items are looked at, evenly spread.
_ITEMS = 256
_MOST_DATASETS = 64


def marks_of(dataset: Any, built_since: float) -> dict[str, str]:
    """A path that was made after `built_since` is left out, since it may be a temporary one."""
    if _is_column(dataset):
        return {"dataset": digest(dataset)} if len(dataset) else {}
    marks = {}
    for path, part in list(_datasets_in(dataset))[:_MOST_DATASETS]:
        length = _length(part)
        for name, value in attributes(part).items():
            if _is_older_path(value, built_since):
                marks[f"{path}.{name}"] = digest([os.path.normpath(value)])
            elif _is_column(value) and len(value) and length in (len(value), None):
                marks[f"{path}.{name}"] = digest(value)
    return marks


def _datasets_in(dataset: Any) -> Iterator[tuple[str, Any]]:
    for path, value in walk({"dataset": dataset}):
        if value is dataset or is_a(value, sys.modules["torch"].utils.data.Dataset):
            yield path, value


def _length(dataset: Any) -> int | None:
    """None for a stream, whose lists name files and not samples."""
    if not is_a(dataset, sys.modules["torch"].utils.data.IterableDataset):
        with contextlib.suppress(Exception):
            return len(dataset)
    return None


def _is_column(value: Any) -> bool:
    if is_tensor(value) or is_array(value):
        return bool(value.ndim)
    return type(value) in (list, tuple, range)


def _is_older_path(value: Any, moment: float) -> bool:
    if not (type(value) is str or is_a(value, pathlib.PurePath)):
        return False
    try:
        return os.stat(value).st_mtime < moment
    except (OSError, ValueError):
        return False


def digest(items: Any) -> str:
    """File names are all read, since one renamed file moves the indices of others."""
    has_names = is_a(items[0], (str, pathlib.PurePath))
    step = 1 if has_names else max(1, len(items) // _ITEMS)
    total = len(items)
    for position in range(0, len(items), step):
        item = items[position]
        if not is_a(item, (str, pathlib.PurePath)):
            item = [each.digest for each in fingerprints_of(item).values()]
        total = zlib.crc32(ascii(str(item)).encode(), total)
    return f"{total:08x}"
