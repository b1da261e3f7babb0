"""A process's own open files: counted when it runs out, and parted from its parent's."""

from __future__ import annotations

import contextlib
import fcntl
import io
import os
import resource
import stat
from collections import Counter
from collections.abc import Mapping
from typing import Any

from ..model.errors import UsageError
from ..model.events import Descriptors
from .graph import is_a, is_tensor, walk
from .structure import leaves

#: A failed call has already closed what it opened, so a process at its limit shows a little less.
_MARGIN = 10
_MOST_COUNTED = 2**16
#: The descriptors of the test process and of the plugin, by which the limit was raised.
_not_counted: set[int] = set()


def open_now() -> list[int]:
    for folder in ("/proc/self/fd", "/dev/fd"):
        with contextlib.suppress(OSError):
            return [int(name) for name in os.listdir(folder)]
    return []


def _is_open(descriptor: int) -> bool:
    try:
        os.fstat(descriptor)
    except OSError:
        return False
    return True


def set_limit(limit: int, own: list[int] | None = None) -> None:
    """Leaves the user's code `limit` descriptors, with the standard streams among them.

    `own` are the plugin's, and come on top. By default so does all that is open now.
    """
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    _not_counted.clear()
    for descriptor in sorted(open_now() if own is None else own):
        # The system's limit is on the numbers, so one above it takes nothing away.
        if 2 < descriptor < limit + len(_not_counted) and _is_open(descriptor):
            _not_counted.add(descriptor)
    if hard != resource.RLIM_INFINITY and limit > hard:
        raise UsageError(f"open_files={limit} is above this system's hard limit of {hard}")
    soft = limit + len(_not_counted)
    if hard != resource.RLIM_INFINITY:
        soft = min(soft, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def _kind(descriptor: int) -> tuple[str, str]:
    mode = os.fstat(descriptor).st_mode
    target = ""
    with contextlib.suppress(OSError):
        target = os.readlink(f"/proc/self/fd/{descriptor}")
    if target.startswith(("/dev/shm/", "/memfd:")):
        return "shared-memory tensors", ""
    if stat.S_ISREG(mode):
        return "files", target
    return "pipes" if stat.S_ISFIFO(mode) else "sockets" if stat.S_ISSOCK(mode) else "others", ""


def census(roots: Mapping[str, Any]) -> Descriptors | None:
    """The open files by kind, if the limit is at hand. Opens nothing to find out."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    kinds: Counter[str] = Counter()
    by_folder: dict[str, list[str]] = {}
    spare = 0
    for descriptor in range(min(limit, _MOST_COUNTED)):
        if descriptor in _not_counted:
            continue
        try:
            kind, target = _kind(descriptor)
        except OSError:
            spare += 1
            if spare > max(_MARGIN, limit // 4):
                return None
            continue
        kinds[kind] += 1
        by_folder.setdefault(os.path.dirname(target), []).append(target)
    most = max((files for folder, files in by_folder.items() if folder), key=len, default=[])
    example = most[-1] if len(most) >= _MARGIN else None
    limit -= len(_not_counted)
    return Descriptors(limit, dict(kinds.most_common()), example, _holder(roots)) if kinds else None


def _holder(roots: Mapping[str, Any]) -> str | None:
    """The container with the most open files or shared tensors in it."""
    counts: Counter[str] = Counter()
    for path, value in walk(roots):
        if is_a(value, (list, dict)) and len(value) >= 8:
            fields = [item for _, item in leaves(value, objects=False)]
            counts[path] = sum(
                is_a(item, io.IOBase) or (is_tensor(item) and item.is_shared()) for item in fields
            )
    return next((path for path, many in counts.most_common(1) if many >= 8), None)


def part_offsets() -> None:
    """Reopens files that are open for reading, so that reads here move no one else's position."""
    for descriptor in open_now():
        with contextlib.suppress(OSError):
            reading = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            if reading and stat.S_ISREG(os.fstat(descriptor).st_mode):
                position = os.lseek(descriptor, 0, os.SEEK_CUR)
                own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
                os.lseek(own, position, os.SEEK_SET)
                os.dup2(own, descriptor, inheritable=os.get_inheritable(descriptor))
                os.close(own)


def _raw_file(value: Any) -> Any:
    """The system's file under a built-in file object. Asking any other would run its code."""
    if type(value) is io.TextIOWrapper:
        value = value.buffer
    if type(value) in (io.BufferedReader, io.BufferedRandom):
        value = value.raw
    return value if is_a(value, io.FileIO) else None


def held_by(source: Any) -> set[int]:
    """The descriptors of the files that these objects keep open."""
    found = set()
    for _, holder in walk({"source": source}):
        is_container = type(holder) in (list, tuple, dict)
        for _, value in leaves(holder, objects=False) if is_container else [("", holder)]:
            with contextlib.suppress(ValueError):  # It has been closed.
                if (raw := _raw_file(value)) is not None:
                    found.add(io.FileIO.fileno(raw))
    return found


def offsets(roots: Mapping[str, Any]) -> dict[str, int]:
    """The system's position in each file that the objects hold open."""
    found = {}
    for path, value in walk(roots, code=True):
        with contextlib.suppress(OSError, ValueError):
            raw = _raw_file(value)
            if raw is not None and io.FileIO.readable(raw) and io.FileIO.fileno(raw) > 2:
                found[path] = os.lseek(io.FileIO.fileno(raw), 0, os.SEEK_CUR)
    return found
