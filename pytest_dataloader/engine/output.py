"""Passes what a run's processes print on to the test's own streams."""

from __future__ import annotations

import codecs
import contextlib
import os
import sys

#: Beyond this a run's output helps no one, and pytest keeps all of it in memory.
_MOST = 4 * 2**20


class Relay:
    def __init__(self, folder: str, name: str) -> None:
        self._name = name
        self._file = open(os.path.join(folder, name), "w+b", buffering=0)  # noqa: SIM115
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._left = _MOST

    def close(self) -> None:
        self._file.close()

    def pass_on(self) -> None:
        if self._left and (data := self._file.read(self._left)):
            self._left -= len(data)
            text = self._decoder.decode(data) + ("" if self._left else "\n[more output left out]\n")
            stream = getattr(sys, self._name)
            encoding = getattr(stream, "encoding", None) or "utf-8"
            stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            stream.flush()


def redirect_output(folder: str) -> None:
    """Runs in the warden, for all of the run's processes."""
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
