"""Opens the files of journals: the one that a scan appends to, and those that are merged."""

from __future__ import annotations

import contextlib
import glob
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from pytest_dataloader.features.scan.journal import Journal
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.system import shared_files


def of_shard(path: Path, shard: tuple[int, int]) -> Path:
    """Each shard has a file of its own, since appends from several machines can mix."""
    number, shards = shard
    return path if shards == 1 else path.with_stem(f"{path.stem}.{number}-of-{shards}")


def _open(path: Path, mode: str) -> IO[bytes]:
    if path.exists() and not path.is_file():
        raise UsageError(f"{path} cannot be a journal, since it is not a regular file")
    try:
        return path.open(mode)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None


@contextlib.contextmanager
def for_reading(path: Path) -> Iterator[Journal]:
    with _open(path, "rb") as file:
        yield Journal(file, str(path))


@contextlib.contextmanager
def for_scanning(path: Path | None) -> Iterator[Journal]:
    """With no path it is a temporary file."""
    if path is None:
        descriptor, name = tempfile.mkstemp(prefix="dl-scan-")
        try:
            with open(descriptor, "r+b") as temporary, _removed_if_killed(name):
                yield Journal(temporary, name)
        finally:
            Path(name).unlink(missing_ok=True)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with _open(path, "a+b") as file:
        _lock(file, path)
        yield Journal(file, str(path))


def _removed_if_killed(name: str) -> contextlib.AbstractContextManager[None]:
    """Elsewhere than on Windows, the trainer removes the name as soon as it has the file open."""
    if sys.platform != "win32":
        return contextlib.nullcontext()
    from pytest_dataloader.runner.launchers.sweeping import swept_if_killed

    return swept_if_killed(glob.escape(name))


def _lock(file: IO[bytes], path: Path) -> None:
    try:
        shared_files.lock(file.fileno())
    except BlockingIOError:
        raise UsageError(f"{path} is in use by a scan that is still running") from None
    except OSError:
        # Lustre, for one, may be mounted without locks.
        return
