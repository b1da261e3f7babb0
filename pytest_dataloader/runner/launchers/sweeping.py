"""Starts and dismisses a sweeper, which removes files if the controller is killed."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from pytest_dataloader.child.reaper import sweeper
from pytest_dataloader.system import processes


@contextlib.contextmanager
def swept_if_killed(*patterns: str) -> Iterator[None]:
    """The patterns are those of `glob`. Nothing is removed when the block ends in any other way."""
    reader, writer = os.pipe()
    if (pid := processes.fork()) == 0:
        os.close(writer)
        sweeper.run(patterns, reader)
    try:
        yield
    finally:
        os.write(writer, b"x")
        os.close(writer)
        os.close(reader)
        # There is nothing to wait for in a process that ignores SIGCHLD.
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, 0)
