"""Where the commands' output goes."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.system.files import write_whole

STDERR = 2


@contextlib.contextmanager
def users_output_to_stderr() -> Iterator[None]:
    """Standard output is for the report alone, which may be JSON."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(STDERR, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)


def write(option: str, path: Path, text: str) -> None:
    try:
        write_whole(path, text)
    except OSError as error:
        raise UsageError(f"{option}: could not write {path}: {error.strerror}") from None
