"""How a process ended: an exit code, a signal as a negative number, or a Windows exception."""

from __future__ import annotations

import signal
import sys

#: Windows reports the exception that killed a process as an exit code from here on.
_FIRST_EXCEPTION = 0x80000000
_EXCEPTIONS = {
    0x80000003: "a breakpoint",
    0xC0000005: "an access violation",
    0xC0000006: "an in-page error",
    0xC0000017: "a lack of memory",
    0xC000001D: "an illegal instruction",
    0xC0000094: "an integer division by zero",
    0xC00000FD: "a stack overflow",
    0xC0000374: "a corrupted heap",
    0xC0000409: "an abort or a buffer overrun",
}

KILLED = -9
#: Windows' error number. A worker that meets it while it imports torch exits with it.
PAGE_FILE_TOO_SMALL = 1455
#: Of a process that touched a mapped page with nothing behind it.
if sys.platform == "win32":
    BUS_ERROR = 0xC0000006
else:
    BUS_ERROR = -signal.SIGBUS


def was_chosen(code: int) -> bool:
    """Whether the process asked to end with this code."""
    return 0 <= code < _FIRST_EXCEPTION


def exit_status(code: int | None) -> str:
    if code is None:
        return "an unknown status"
    if was_chosen(code):
        return f"exit code {code}"
    if code > 0:
        return f"{_EXCEPTIONS.get(code, 'an exception')} (0x{code:08X})"
    names = {each.value: each.name for each in signal.Signals}
    return f"{names.get(-code, 'signal')}({code})"
