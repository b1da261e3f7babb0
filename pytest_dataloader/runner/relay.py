"""Passes what a run's processes print on to the controller's own streams."""

from __future__ import annotations

import codecs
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
        # Some C libraries remember that they met the end, until a seek.
        self._file.seek(_MOST - self._left)
        if self._left and (data := self._file.read(self._left)):
            self._left -= len(data)
            text = self._decoder.decode(data) + ("" if self._left else "\n[more output left out]\n")
            stream = getattr(sys, self._name)
            encoding = getattr(stream, "encoding", None) or "utf-8"
            stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            stream.flush()
