"""Shared memory that needs no mount: segments outside /dev/shm, counted as a tmpfs would.

Under torch's `file_descriptor` strategy a segment is an anonymous memory file. Under
`file_system` it is a file in the run's folder, so that it costs no descriptor, as in torch.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from pytest_dataloader.model.units import PAGE, whole_pages
from pytest_dataloader.system.files import write_whole
from pytest_dataloader.system.libc import call
from pytest_dataloader.system.shm.tmpfs import SHM

_NAME = "dataloader-segment"
_Segment = tuple[tuple[int, int], int]  # device and inode, and bytes


def new_descriptor(size: int) -> int:
    close_on_exec = 1
    descriptor = call("memfd_create", _NAME.encode(), close_on_exec)
    os.ftruncate(descriptor, size)
    return descriptor


def segments_in(folder: str) -> str:
    """The folder for named segments. That it exists tells meters to read memory maps too."""
    path = os.path.join(folder, "segments")
    os.makedirs(path, exist_ok=True)
    return path


def new_file(folder: str, size: int) -> str:
    descriptor, path = tempfile.mkstemp(dir=segments_in(folder))
    os.ftruncate(descriptor, size)
    os.close(descriptor)
    return path


def host_has_room(size: int) -> bool:
    """Whether the real /dev/shm can take this and keep half of its free space."""
    usage = os.statvfs(SHM)
    return 2 * size < usage.f_bavail * usage.f_frsize


def _open_segments(pid: int) -> Iterator[_Segment]:
    folder = f"/proc/{pid}/fd"
    try:
        names = os.listdir(folder)
    except OSError:
        return
    for name in names:
        with contextlib.suppress(OSError):
            if os.readlink(f"{folder}/{name}").startswith((f"/memfd:{_NAME}", f"{SHM}/")):
                info = os.stat(f"{folder}/{name}")
                yield (info.st_dev, info.st_ino), whole_pages(info.st_size)


def _mapped_segments(pid: int, prefixes: tuple[str, ...]) -> Iterator[_Segment]:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/maps", errors="replace") as maps:
        for line in maps:
            span, _, _, device, inode, *path = line.split(maxsplit=5)
            if path and path[0].startswith(prefixes):
                low, high = (int(end, 16) for end in span.split("-"))
                major, minor = (int(part, 16) for part in device.split(":"))
                yield (os.makedev(major, minor), int(inode)), high - low


def begin(folder: str) -> None:
    """Notes the segments that this process inherited, which are not the run's."""
    keys = [key for key, _ in _open_segments(os.getpid())]
    # Every rank writes the same, while another may be reading it.
    write_whole(Path(folder, "inherited"), json.dumps(keys))


def semaphore_bytes(workers: int) -> int:
    """A loader's semaphores take a page each: three for each queue, five for its event."""
    return (3 * (workers + 1) + 5) * PAGE if workers else 0


class Meter:
    """Sums the segments that the run's processes hold, each counted once."""

    def __init__(self, folder: str, pids: Callable[[], Iterable[int]]) -> None:
        self._pids = pids
        self._named = os.path.join(folder, "segments")
        with open(os.path.join(folder, "inherited")) as file:
            self._inherited = {(device, inode) for device, inode in json.load(file)}

    def used(self) -> int:
        pids = list(self._pids())
        sizes = {key: size for pid in pids for key, size in _open_segments(pid)}
        by_name: dict[int, int] = {}
        if os.path.isdir(self._named):
            # By inode alone: an overlay file system shows one device in stat, another in maps.
            for pid in pids:
                mapped = _mapped_segments(pid, (self._named, f"{SHM}/torch_"))
                by_name.update((key[1], size) for key, size in mapped if key not in sizes)
            with contextlib.suppress(OSError):
                for entry in list(os.scandir(self._named)):
                    with contextlib.suppress(OSError):
                        by_name[entry.stat().st_ino] = whole_pages(entry.stat().st_size)
        held = sum(size for key, size in sizes.items() if key not in self._inherited)
        return held + sum(by_name.values()) + semaphore_bytes(len(pids) - 1)


@functools.cache
def obstacle() -> str | None:
    if sys.platform != "linux":
        return "only Linux has anonymous memory files"
    try:
        descriptor = new_descriptor(PAGE)
    except OSError as error:
        return f"anonymous memory files are not available ({error})"
    try:
        inode = os.fstat(descriptor).st_ino
        seen = any(key[1] == inode for key, _ in _open_segments(os.getpid()))
    finally:
        os.close(descriptor)
    return None if seen else "/proc does not list this process's open files"
