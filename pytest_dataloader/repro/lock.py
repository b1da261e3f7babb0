"""Lets one process at a time make a fault's files. For `make.py`, in the controller."""

from __future__ import annotations

import contextlib
import fcntl
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

_POLL_SECONDS = 0.05


@contextlib.contextmanager
def locked(path: Path, while_waiting: Callable[[], None]) -> Iterator[None]:
    """The file exists only while the lock is held."""
    path.parent.mkdir(parents=True, exist_ok=True)
    while True:
        with open(path, "a") as file:
            if _took(file, path):
                try:
                    yield
                finally:
                    path.unlink(missing_ok=True)
                    # A fork may still have the descriptor, so closing it would not be enough.
                    fcntl.flock(file, fcntl.LOCK_UN)
                return
        while_waiting()
        time.sleep(_POLL_SECONDS)


def _took(file: IO[str], path: Path) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # The last holder may have removed the file since it was opened.
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except (BlockingIOError, FileNotFoundError):
        return False
