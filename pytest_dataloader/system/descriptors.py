"""A process's own open files: counted when it runs out, and parted from its parent's."""

from __future__ import annotations

import contextlib
import os
import stat
import sys

from pytest_dataloader.model import changes
from pytest_dataloader.model.errors import UsageError

#: Windows limits neither the handles of a process nor, in a way that can be set, its descriptors.
CAN_LIMIT = sys.platform != "win32"
if CAN_LIMIT:
    import fcntl
    import resource

_LISTINGS = {"linux": "/proc/self/fd", "win32": None}
#: The descriptors of the test process and of the plugin, by which the limit was raised.
not_counted: set[int] = set()


def open_now() -> list[int]:
    if folder := _LISTINGS.get(sys.platform, "/dev/fd"):
        with contextlib.suppress(OSError):
            return [int(name) for name in os.listdir(folder)]
    return []


def _is_open(descriptor: int) -> bool:
    try:
        os.fstat(descriptor)
    except OSError:
        return False
    return True


def current_limit() -> int | None:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] if CAN_LIMIT else None


@changes.condition(
    "`open_files` is for the user's code, so the plugin's and pytest's descriptors come on top.",
    test="one_file_within_the_limit",
    blind_spot="Of the files that the test opened, only the source's file objects are counted.",
)
def set_limit(limit: int, own: list[int] | None = None) -> None:
    """Leaves the user's code `limit` descriptors, with the standard streams among them.

    `own` are the plugin's, and come on top. By default so does all that is open now.
    """
    if not CAN_LIMIT:
        return
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    not_counted.clear()
    for descriptor in sorted(open_now() if own is None else own):
        # The system's limit is on the numbers, so one above it takes nothing away.
        if 2 < descriptor < limit + len(not_counted) and _is_open(descriptor):
            not_counted.add(descriptor)
    if hard != resource.RLIM_INFINITY and limit > hard:
        raise UsageError(f"open_files={limit} is above this system's hard limit of {hard}")
    soft = limit + len(not_counted)
    if hard != resource.RLIM_INFINITY:
        soft = min(soft, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def kind_of(descriptor: int) -> tuple[str, str]:
    mode = os.fstat(descriptor).st_mode
    target = ""
    with contextlib.suppress(OSError):
        target = os.readlink(f"/proc/self/fd/{descriptor}")
    if target.startswith(("/dev/shm/", "/memfd:")):
        return "shared-memory tensors", ""
    if stat.S_ISREG(mode):
        return "files", target
    return "pipes" if stat.S_ISFIFO(mode) else "sockets" if stat.S_ISSOCK(mode) else "others", ""


@changes.repair(
    "A read in the trainer must not move the position of the test's open file.",
    test="test_the_tests_file_keeps_its_position",
)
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
