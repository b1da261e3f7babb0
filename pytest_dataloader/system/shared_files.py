"""Files that several processes use at once: a log, a mapped file, and a lock."""

from __future__ import annotations

import mmap
import os
import sys

__all__ = ["Log", "lock", "mapped", "unlock"]

if sys.platform == "win32":
    import msvcrt

    from pytest_dataloader.system.windows.logs import Log

    #: A locked byte cannot be read or written, so it lies beyond the end of any file.
    _LOCKED_BYTE = 2**40

    def _set_lock(descriptor: int, mode: int) -> None:
        position = os.lseek(descriptor, 0, os.SEEK_CUR)
        os.lseek(descriptor, _LOCKED_BYTE, os.SEEK_SET)
        try:
            msvcrt.locking(descriptor, mode, 1)
        except OSError as error:
            raise BlockingIOError(*error.args) from None
        finally:
            os.lseek(descriptor, position, os.SEEK_SET)

    def lock(descriptor: int, wait: bool = False) -> None:
        _set_lock(descriptor, msvcrt.LK_LOCK if wait else msvcrt.LK_NBLCK)

    def unlock(descriptor: int) -> None:
        _set_lock(descriptor, msvcrt.LK_UNLCK)

else:
    import fcntl

    class Log:
        def __init__(self, path: str) -> None:
            self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)

        def append(self, data: bytes) -> None:
            # One write, so that neither another process nor a signal handler can split it.
            os.write(self.descriptor, data)

        def read(self, size: int, offset: int) -> bytes:
            return os.pread(self.descriptor, size, offset)

        def close(self) -> None:
            os.close(self.descriptor)

    def lock(descriptor: int, wait: bool = False) -> None:
        """Raises BlockingIOError if another holds it, and `wait` is false."""
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))

    def unlock(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_UN)


def mapped(path: str, size: int) -> mmap.mmap:
    """Makes the file if it is missing, and keeps what it holds."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        # Windows lengthens a file as it maps it, and cannot resize one that is mapped.
        if sys.platform != "win32":
            os.ftruncate(descriptor, size)
        mapping = mmap.mmap(descriptor, size)
    finally:
        os.close(descriptor)
    if sys.platform != "win32":
        # Few of its pages are ever used, and the first touch would read megabytes ahead.
        mapping.madvise(mmap.MADV_RANDOM)
    return mapping
