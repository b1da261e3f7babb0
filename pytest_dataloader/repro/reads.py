"""Learns which data files a run reads, for a script's header. Runs in the controller."""

from __future__ import annotations

import os
import sys

from pytest_dataloader.checks.trace import Trace

_NOT_DATA = ("/proc/", "/sys/", "/dev/", sys.prefix + os.sep, sys.base_prefix + os.sep)
_CODE = (".py", ".pyc", ".so")


def files_read(trace: Trace) -> list[str]:
    """Those opened from Python and not written first. A native library's are not seen."""
    first_was_write: dict[str, bool] = {}
    for path, writes in trace.opened:
        first_was_write.setdefault(path, writes)
    return [path for path, written in first_was_write.items() if not written and _is_data(path)]


def _is_data(path: str) -> bool:
    return os.path.isfile(path) and not path.startswith(_NOT_DATA) and not path.endswith(_CODE)
