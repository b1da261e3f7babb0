"""Counts a process's descriptors by kind, when an error finds it near its limit."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping
from typing import Any

from pytest_dataloader.objects.open_files import holder_of_most
from pytest_dataloader.protocol.faults import Descriptors
from pytest_dataloader.system.descriptors import current_limit, kind_of, not_counted

#: A failed call has already closed what it opened, so a process at its limit shows a little less.
_MARGIN = 10
_MOST_COUNTED = 2**16


def census(roots: Mapping[str, Any]) -> Descriptors | None:
    """The open files by kind, if the limit is at hand. Opens nothing to find out."""
    if (limit := current_limit()) is None:
        return None
    kinds: Counter[str] = Counter()
    by_folder: dict[str, list[str]] = {}
    spare = 0
    for descriptor in range(min(limit, _MOST_COUNTED)):
        if descriptor in not_counted:
            continue
        try:
            kind, target = kind_of(descriptor)
        except OSError:
            spare += 1
            if spare > max(_MARGIN, limit // 4):
                return None
            continue
        kinds[kind] += 1
        by_folder.setdefault(os.path.dirname(target), []).append(target)
    most = max((files for folder, files in by_folder.items() if folder), key=len, default=[])
    example = most[-1] if len(most) >= _MARGIN else None
    limit -= len(not_counted)
    if not kinds:
        return None
    return Descriptors(limit, dict(kinds.most_common()), example, holder_of_most(roots))
