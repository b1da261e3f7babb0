"""The files and connections that another process has open, and whether bytes move through them.

It reads /proc, so it sees native code as well as Python. Other systems show nothing. No file is
opened and no file server is asked, since the process may be stuck on a mount that does not answer.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import os
import re
import socket
import stat
import struct
import sys
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import psutil

from pytest_dataloader.system import libc

#: The time in nanoseconds, as the kernel would date a file now. Linux takes that from
#: CLOCK_REALTIME_COARSE, which lags behind the exact clock by some milliseconds.
file_time: Callable[[], int] = time.time_ns
if sys.platform == "linux":
    file_time = functools.partial(time.clock_gettime_ns, 5)

#: For statx(): take what the kernel has cached, and ask for the birth time too.
_DONT_SYNC, _BASIC_FIELDS, _BIRTH_FIELD, _STATX_BYTES = 0x4000, 0x7FF, 0x800, 256
#: Of `struct statx`: the mask, links, mode, inode, size, birth time and device.
_STATX = struct.Struct("=I12xI8xH2xQQ32xqI44xII")
#: Asks netlink's sock_diag for `struct tcp_info` of every socket of one address family.
_TCP_REQUEST = struct.Struct("=IHH8xBBBxI48x")
_SOCK_DIAG, _BY_FAMILY, _DUMP, _TCP_INFO, _ALL_BUT_TIME_WAIT = 4, 20, 0x301, 2, 0xFBF
#: Offsets in an answer, and of the bytes sent and received in `struct tcp_info`.
_INODE_AT, _ATTRIBUTES_AT, _COUNTS_AT = 84, 88, 120

#: What lies directly in /dev/shm is shared memory, but a folder there may hold a cache.
_NOT_FILE = re.compile(r"[^/]|/proc/|/sys/|/memfd:|/dev/shm/[^/]*$")
_LOG = re.compile(r"(^|[._-])logs?([._-][\d_-]+)?(\.(txt|csv|jsonl?))?$|\.tfevents\.", re.I)
_TEXT = re.compile(r"^[^.]*$|\.(txt|out|err|csv|tsv|jsonl?|ndjson)$", re.I)
#: A connection that carries this many bytes a second, and that many times more in one direction
#: than in the other, is a transfer even if it is made of many requests.
_BULK_RATE, _BULK_RATIO = 2**16, 16


@dataclass(frozen=True)
class OpenFile:
    descriptor: int
    path: str
    #: Its device and inode.
    identity: tuple[int, int]
    is_deleted: bool
    size: int
    #: By `file_time`. None on a file system that does not keep it.
    born_at: int | None
    position: int
    writes: bool
    appends: bool
    #: The kinds of lock that are held through this descriptor: "POSIX", "FLOCK" and others.
    locks: tuple[str, ...]

    @property
    def is_log(self) -> bool:
        """A resumed download is appended to as well, so that alone does not make a log."""
        name = os.path.basename(self.path)
        return self.descriptor == 2 or bool(
            _LOG.search(name) or (self.appends and _TEXT.search(name))
        )


def _links(pid: int) -> Iterator[tuple[int, str]]:
    with contextlib.suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                yield int(name), os.readlink(f"/proc/{pid}/fd/{name}")


def files_of(pid: int) -> Iterator[OpenFile]:
    """The regular files that the process has open."""
    for descriptor, target in _links(pid):
        if not _NOT_FILE.match(target):
            # The process may close the file meanwhile.
            with contextlib.suppress(OSError):
                if file := _describe(pid, descriptor, target):
                    yield file


def _describe(pid: int, descriptor: int, path: str) -> OpenFile | None:
    link, answer = f"/proc/{pid}/fd/{descriptor}", ctypes.create_string_buffer(_STATX_BYTES)
    libc.call("statx", 0, link.encode(), _DONT_SYNC, _BASIC_FIELDS | _BIRTH_FIELD, answer)
    mask, links, mode, inode, size, seconds, nanoseconds, *device = _STATX.unpack_from(answer)
    if not stat.S_ISREG(mode):
        return None
    with open(f"/proc/{pid}/fdinfo/{descriptor}") as file:
        (_, position), (_, octal_flags), *others = map(str.split, file)
    flags = int(octal_flags, 8)
    return OpenFile(
        descriptor,
        path,
        identity=(os.makedev(*device), inode),
        is_deleted=not links,
        size=size,
        born_at=seconds * 10**9 + nanoseconds if mask & _BIRTH_FIELD and seconds else None,
        position=int(position),
        writes=bool(flags & (os.O_WRONLY | os.O_RDWR)),
        appends=bool(flags & os.O_APPEND),
        locks=tuple(words[2] for words in others if words[0] == "lock:"),
    )


def _connections(pids: Collection[int]) -> dict[int, tuple[int, int]]:
    """The bytes that each TCP connection of these processes has sent and received, by its inode.

    /proc counts no bytes that go through send() and recv(), so this asks as `ss` does.
    """
    targets = (target for pid in pids for _, target in _links(pid))
    inodes = {int(match[1]) for each in targets if (match := re.match(r"socket:\[(\d+)", each))}
    counts = {}
    for family in (socket.AF_INET, socket.AF_INET6) if inodes else ():
        # A sandbox may forbid netlink, and a kernel may have no IPv6.
        with contextlib.suppress(OSError, struct.error):
            for answer in _tcp_sockets(family):
                (inode,) = struct.unpack_from("=I", answer, _INODE_AT)
                at = _ATTRIBUTES_AT
                while inode in inodes and at < len(answer):
                    length, kind = struct.unpack_from("=HH", answer, at)
                    if kind == _TCP_INFO:
                        counts[inode] = struct.unpack_from("=QQ", answer, at + 4 + _COUNTS_AT)
                    at += _aligned(length)
    return counts


def _tcp_sockets(family: int) -> Iterator[bytes]:
    if sys.platform != "linux":
        return
    wanted = (family, socket.IPPROTO_TCP, 1 << (_TCP_INFO - 1), _ALL_BUT_TIME_WAIT)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _SOCK_DIAG) as kernel:
        kernel.settimeout(1)
        kernel.send(_TCP_REQUEST.pack(_TCP_REQUEST.size, _BY_FAMILY, _DUMP, *wanted))
        while answers := kernel.recv(2**16):
            while answers:
                length, kind = struct.unpack_from("=IH", answers)
                if kind != _BY_FAMILY:  # the end of the list, or an error
                    return
                yield answers[:length]
                answers = answers[_aligned(length) :]


def _aligned(length: int) -> int:
    return max(4, length + -length % 4)


def _read_from_storage(pid: int) -> int:
    """Leaves out what came from the page cache, and so a file that is read over and over."""
    if sys.platform == "linux":
        with contextlib.suppress(psutil.Error, AttributeError):  # a kernel may not count
            return int(psutil.Process(pid).io_counters().read_bytes)
    return 0


class Traffic:
    """Compares looks at some processes during one wait, to tell a transfer from a loop.

    A transfer goes forward through one file or one answer. A loop that polls or retries moves bytes
    too, but it begins its file again, sends a request for each answer, or only writes a log.
    """

    def __init__(self, own_folders: Collection[str]) -> None:
        """Files that lie directly in these folders, or that this process writes, do not count."""
        self._own_folders = {os.path.realpath(folder) for folder in own_folders}
        self._own_files = {file.identity for file in files_of(os.getpid()) if file.writes}
        self._positions: dict[tuple[object, ...], int] = {}
        self._rewinds: collections.Counter[tuple[object, ...]] = collections.Counter()
        self._counts: dict[int, tuple[int, int]] = {}
        #: Each answer that has grown, as its connection and the bytes that were sent before it.
        self._answers: set[tuple[int, int]] = set()
        self._looked_at: float | None = None

    def has_moved(self, pids: Collection[int], now: float) -> bool:
        """Whether a transfer has gone forward since the last call."""
        in_files = self._files_moved(pids)
        in_connections = self._connections_moved(pids, now)
        self._looked_at = now
        return in_files or in_connections

    def _files_moved(self, pids: Collection[int]) -> bool:
        before, self._positions = self._positions, {}
        for pid in pids:
            self._positions[pid, "storage"] = _read_from_storage(pid)
            for file in filter(self._may_be_transfer, files_of(pid)):
                # pwrite() and a mapping leave the position where it is.
                size = file.size if file.writes else 0
                self._positions[pid, file.descriptor, file.identity] = file.position + size
        moved = False
        for key, position in self._positions.items():
            if position < before.get(key, position):
                self._rewinds[key] += 1
            elif position > before.get(key, position):
                # One step back is usual, as when a video has its index at the end.
                moved = moved or self._rewinds[key] <= 1
        return moved

    def _may_be_transfer(self, file: OpenFile) -> bool:
        is_own = file.writes and file.identity in self._own_files
        return not (is_own or file.is_log or os.path.dirname(file.path) in self._own_folders)

    def _connections_moved(self, pids: Collection[int], now: float) -> bool:
        before, self._counts = self._counts, _connections(pids)
        if self._looked_at is None:
            return False
        moved = False
        for inode, (sent, received) in self._counts.items():
            sent_before, received_before = before.get(inode, (0, 0))
            less, more = sorted((sent - sent_before, received - received_before))
            if more > max(_BULK_RATE * (now - self._looked_at), _BULK_RATIO * less):
                moved = True
            elif sent == sent_before and received > received_before:
                # The reply to a poll comes in one piece. Only the first is given the benefit.
                moved = moved or (inode, sent) in self._answers or not self._answers
                self._answers.add((inode, sent))
        return moved
