"""Sends what a run's processes print to files in the run's folder, and flushes their streams."""

from __future__ import annotations

import contextlib
import os
import sys

from pytest_dataloader.model import changes


@changes.tap(
    "What a run prints belongs in its test's output, also when its processes are killed. The "
    "streams are unbuffered, and on Windows in UTF-8.",
    test="test_a_mixed_suite",
)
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
