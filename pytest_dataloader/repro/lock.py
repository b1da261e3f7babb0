"""Lets one process at a time make a fault's files. For `make.py`, in the controller."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from pytest_dataloader.system import shared_files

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
                    _give_up(file, path)
                return
        while_waiting()
        time.sleep(_POLL_SECONDS)


def _give_up(file: IO[str], path: Path) -> None:
    if sys.platform == "win32":
        # An open file cannot be removed there. If another process has it open, that one will.
        file.close()
        with contextlib.suppress(PermissionError):
            path.unlink(missing_ok=True)
    else:
        path.unlink(missing_ok=True)
        # A fork may still have the descriptor, so closing it would not be enough.
        shared_files.unlock(file.fileno())


def _took(file: IO[str], path: Path) -> bool:
    try:
        shared_files.lock(file.fileno())
        # The last holder may have removed the file since it was opened.
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except (BlockingIOError, FileNotFoundError):
        return False
