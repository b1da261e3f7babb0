"""Calls into kernel32, for what Python's own modules do not offer."""

from __future__ import annotations

import ctypes
import functools
import sys
from typing import Any

assert sys.platform == "win32"

FOREVER = 0xFFFFFFFF
_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_HANDLE, _TEXT, _NUMBER, _POINTER = (
    ctypes.c_void_p,
    ctypes.c_wchar_p,
    ctypes.c_uint32,
    ctypes.c_void_p,
)
#: Each function's result, and then its arguments.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "AssignProcessToJobObject": (_NUMBER, _HANDLE, _HANDLE),
    "CloseHandle": (_NUMBER, _HANDLE),
    "CreateEventW": (_HANDLE, _POINTER, _NUMBER, _NUMBER, _TEXT),
    "CreateJobObjectW": (_HANDLE, _POINTER, _TEXT),
    "CreateMutexW": (_HANDLE, _POINTER, _NUMBER, _TEXT),
    "OpenProcess": (_HANDLE, _NUMBER, _NUMBER, _NUMBER),
    "QueryInformationJobObject": (_NUMBER, _HANDLE, _NUMBER, _POINTER, _NUMBER, _POINTER),
    "ReleaseMutex": (_NUMBER, _HANDLE),
    "SetEvent": (_NUMBER, _HANDLE),
    "SetInformationJobObject": (_NUMBER, _HANDLE, _NUMBER, _POINTER, _NUMBER),
    "TerminateJobObject": (_NUMBER, _HANDLE, _NUMBER),
    "WaitForSingleObject": (_NUMBER, _HANDLE, _NUMBER),
}


@functools.cache
def _function(name: str) -> Any:
    function = getattr(_kernel, name)
    function.restype, *arguments = _SIGNATURES[name]
    function.argtypes = arguments
    return function


def call(name: str, *args: object) -> int:
    """For a function that returns zero when it fails."""
    if not (result := _function(name)(*args)):
        raise ctypes.WinError(ctypes.get_last_error())
    return int(result)


def wait_for(handle: int, milliseconds: int = FOREVER) -> None:
    _function("WaitForSingleObject")(handle, milliseconds)
