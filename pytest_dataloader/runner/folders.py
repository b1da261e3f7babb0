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

#: multiprocessing puts sockets in a run's folder, and a socket's path is short.
_LONGEST_TEMP = 52


@contextlib.contextmanager
def temporary_folder() -> Iterator[str]:
    folder = new_folder()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def new_folder() -> str:
    return tempfile.mkdtemp(prefix=_prefix(os.getpid()), dir=_parent())


def pattern() -> str:
    """Matches the folders of this process, and of no other."""
    return glob.escape(os.path.join(_parent(), _prefix(os.getpid()))) + "*"


def _parent() -> str:
    parent = tempfile.gettempdir()
    return parent if len(parent) < _LONGEST_TEMP or sys.platform == "win32" else "/tmp"


@functools.cache
def _prefix(pid: int) -> str:
    """It is not the pid itself, since containers that share a folder may share pids too."""
    return f"dl-{os.urandom(4).hex()}"
