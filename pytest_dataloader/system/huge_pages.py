"""Makes a process cheaper to fork, by asking Linux to keep its heap in huge pages.

A fork, an exit and a reading of USS each visit every page, and importing torch makes 40,000 small
ones. Writes are still copied and counted by the small page. Where the system has no huge pages
to give, or is older than Linux 6.1, nothing changes.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import mmap
import time
from collections.abc import Iterator
from pathlib import Path

from pytest_dataloader.model import changes
from pytest_dataloader.model.units import MIB
from pytest_dataloader.system import libc

_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_MADV_COLLAPSE = 25
_HUGE = 2 * MIB
#: A process that has loaded its data is not copied whole, and a slow system is not waited for.
_MOST_BLOCKS, _SECONDS = 512, 1.0
#: A block's untouched pages become resident too, so it must be this full already.
_FULL = 0.75


def _heap_blocks() -> Iterator[int]:
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, rights, _, _, _, *name = line.split()
        if rights == b"rw-p" and name in ([], [b"[heap]"]):
            start, end = (int(address, 16) for address in span.split(b"-"))
            yield from range(start + -start % _HUGE, end - _HUGE + 1, _HUGE)


def _is_full(block: int) -> bool:
    resident = ctypes.create_string_buffer(_HUGE // mmap.PAGESIZE)
    libc.call("mincore", block, _HUGE, resident)
    return sum(flag & 1 for flag in resident.raw) >= _FULL * len(resident)


@changes.condition(
    "Warm runs fork often, and a heap in huge pages is quicker to fork.",
    test="test_a_write_to_a_huge_page_is_counted_by_the_small_page",
)
def gather() -> None:
    deadline = time.monotonic() + _SECONDS
    with contextlib.suppress(OSError):
        # The request would override this choice of the administrator's.
        if "[never]" in _SETTING.read_text():
            return
        for block in itertools.islice(_heap_blocks(), _MOST_BLOCKS):
            # It may have been freed since it was listed, or the system may refuse.
            with contextlib.suppress(OSError):
                if _is_full(block):
                    libc.call("madvise", block, _HUGE, _MADV_COLLAPSE)
            if time.monotonic() > deadline:
                return
