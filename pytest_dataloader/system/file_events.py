"""Tells which files of some folders are opened, by Python or by a native library.

It uses Linux's inotify, which hears every process on the machine. So what it tells is exact only
for a folder that no other program uses.
"""

from __future__ import annotations

import contextlib
import os
import struct
import sys
from collections.abc import Iterable

from pytest_dataloader.system.libc import call

_OPENED, _MOVED_IN, _CREATED, _IS_FOLDER = 0x20, 0x80, 0x100, 0x40000000
#: An event begins with its watch, its kind, a cookie, and the length of the name that follows.
_HEADER = struct.Struct("iIII")
_READ_BYTES = 2**16


class FileEvents:
    def __init__(self, folders: Iterable[str]) -> None:
        #: The files that were there before and have been opened, in that order.
        self.opened: dict[str, None] = {}
        self._created: set[str] = set()
        self._folders: dict[int, str] = {}
        self._descriptor: int | None = None
        # Only Linux has the call, and it allows each user only so many watches.
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                self._descriptor = call("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC)
        # Finding the folders may take a while, and nothing would read the events meanwhile.
        for folder in list(folders) if self._descriptor is not None else ():
            self._watch(folder)

    def _watch(self, folder: str) -> None:
        kinds = _OPENED | _MOVED_IN | _CREATED
        with contextlib.suppress(OSError):
            watch = call("inotify_add_watch", self._descriptor, os.fsencode(folder), kinds)
            self._folders.setdefault(watch, folder)

    def read(self) -> None:
        """Must be called often, since the kernel holds only so many events."""
        with contextlib.suppress(BlockingIOError):
            while self._descriptor is not None:
                self._take(os.read(self._descriptor, _READ_BYTES))

    def _take(self, events: bytes) -> None:
        offset = 0
        while offset < len(events):
            watch, kind, _, length = _HEADER.unpack_from(events, offset)
            offset += _HEADER.size + length
            name = events[offset - length : offset].rstrip(b"\0")
            if name and not kind & _IS_FOLDER:
                self._note(os.path.join(self._folders[watch], os.fsdecode(name)), kind)

    def _note(self, path: str, kind: int) -> None:
        if not kind & _OPENED:
            self._created.add(path)
        elif path not in self._created:
            self.opened[path] = None

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
