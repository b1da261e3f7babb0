"""Windows appends by a seek and then a write, so the writers of a log must take turns."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator

from pytest_dataloader.system.windows import kernel

assert sys.platform == "win32"


class Log:
    def __init__(self, path: str) -> None:
        self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_BINARY)
        # Windows hands a mutex on when its holder dies. Its name may hold no backslash.
        name = "-".join(path.split(os.sep)[-2:])
        self._mutex = kernel.call("CreateMutexW", None, False, f"pytest-dataloader-{name}")

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        kernel.wait_for(self._mutex)
        try:
            yield
        finally:
            kernel.call("ReleaseMutex", self._mutex)

    def append(self, data: bytes) -> None:
        with self._turn():
            os.write(self.descriptor, data)

    def read(self, size: int, offset: int) -> bytes:
        with self._turn():
            os.lseek(self.descriptor, offset, os.SEEK_SET)
            return os.read(self.descriptor, size)

    def close(self) -> None:
        os.close(self.descriptor)
        kernel.call("CloseHandle", self._mutex)
