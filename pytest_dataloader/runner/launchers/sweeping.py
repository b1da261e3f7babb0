"""Starts and dismisses a sweeper, which removes files if the controller is killed."""

from __future__ import annotations

import contextlib
import os
import subprocess
from collections.abc import Iterator, Sequence

from pytest_dataloader.child.reaper import sweeper
from pytest_dataloader.model.platforms import CAN_FORK
from pytest_dataloader.system import processes
from pytest_dataloader.system.interpreter import python_command

#: On Windows this keeps Ctrl-C from a process.
_OWN_GROUP = 0x200


@contextlib.contextmanager
def swept_if_killed(*patterns: str) -> Iterator[None]:
    """The patterns are those of `glob`. Nothing is removed when the block ends in any other way."""
    with (_forked if CAN_FORK else _started)(patterns):
        yield


@contextlib.contextmanager
def _started(patterns: Sequence[str]) -> Iterator[None]:
    code = f"import {sweeper.__name__} as sweeper; sweeper.run(sys.argv[1:], 0)"
    nowhere = subprocess.DEVNULL
    with subprocess.Popen(
        python_command(code, *patterns),
        stdin=subprocess.PIPE,
        stdout=nowhere,
        stderr=nowhere,
        creationflags=_OWN_GROUP,
    ) as process:
        try:
            yield
        finally:
            process.communicate(b"x")


@contextlib.contextmanager
def _forked(patterns: Sequence[str]) -> Iterator[None]:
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
