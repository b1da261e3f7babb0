"""Sends what a run's processes print to files in the run's folder, and flushes their streams."""

from __future__ import annotations

import contextlib
import os
import sys


def redirect_output(folder: str) -> None:
    """Runs in the reaper, for all of the run's processes."""
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    for number, name in ((1, "stdout"), (2, "stderr")):
        with open(os.path.join(folder, name), "ab") as file:
            os.dup2(file.fileno(), number)
        stream = open(number, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
        setattr(sys, name, stream)
    # A spawned worker that is killed would lose what it has buffered.
    os.environ["PYTHONUNBUFFERED"] = "1"


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
