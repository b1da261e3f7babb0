"""The temporary folders of the controller's runs, named so that a sweeper can find them all."""

from __future__ import annotations

import contextlib
import functools
import glob
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator

from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.units import MIB

#: multiprocessing puts sockets in a run's folder, and a socket's path is short.
_LONGEST_TEMP = 52
#: With less room than this, a run's processes may fail to write their status.
_LEAST_ROOM = MIB


@contextlib.contextmanager
def temporary_folder() -> Iterator[str]:
    folder = new_folder()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def new_folder() -> str:
    check_room()
    return tempfile.mkdtemp(prefix=_prefix(os.getpid()), dir=_parent())


def lasting_folder() -> str:
    """Is made anew, and has the same path each time that this process asks for it."""
    check_room()
    folder = os.path.join(_parent(), f"{_prefix(os.getpid())}-files")
    os.mkdir(folder, 0o700)
    return folder


def check_room() -> None:
    check(_parent())


def check(folder: str) -> None:
    """Raises `UsageError` if a run cannot keep its files in this temporary folder."""
    parent = _parent()
    with contextlib.suppress(FileNotFoundError):
        if shutil.disk_usage(parent).free < _LEAST_ROOM:
            raise UsageError(
                f"the temporary folder {parent} is full. Make room, or set TMPDIR to another folder"
            )
    if not os.path.isdir(folder):
        raise UsageError(
            f"the temporary folder {folder} has vanished. Set TMPDIR to a folder that nothing "
            "empties during a run"
        )


def pattern() -> str:
    """Matches the folders of this process, and of no other."""
    return glob.escape(os.path.join(_parent(), _prefix(os.getpid()))) + "*"


def _parent() -> str:
    try:
        parent = tempfile.gettempdir()
    except FileNotFoundError as error:
        raise UsageError(f"every temporary folder is full or missing: {error.strerror}") from None
    return parent if len(parent) < _LONGEST_TEMP or sys.platform == "win32" else "/tmp"


@functools.cache
def _prefix(pid: int) -> str:
    """It is not the pid itself, since containers that share a folder may share pids too."""
    return f"dl-{os.urandom(4).hex()}"
