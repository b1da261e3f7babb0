"""The Linux calls that Python 3.10's `os` lacks."""

from __future__ import annotations

import ctypes
import functools
import os
import sys


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def call(name: str, *args: object) -> int:
    function = None if sys.platform == "win32" else getattr(_libc(), name, None)
    if function is None:
        raise OSError(f"this system has no {name}()")
    result = int(function(*(ctypes.c_ulong(arg) if isinstance(arg, int) else arg for arg in args)))
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}")
    return result
