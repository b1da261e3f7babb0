"""Learns which data files a run reads, for a script's header."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pytest_dataloader.protocol.job import Job

_NOT_DATA = ("/proc/", "/sys/", "/dev/", sys.prefix + os.sep, sys.base_prefix + os.sep)
_CODE = (".py", ".pyc", ".so")


def files_read(job: Job, run: Callable[[Job], object]) -> list[str]:
    """Those opened from Python and not written first. A native library's are not seen."""
    with tempfile.TemporaryFile("a+b", buffering=0) as log:

        def note(event: str, args: tuple[Any, ...]) -> None:
            if event == "open" and isinstance(args[0], str | os.PathLike):
                mark = b"w" if args[2] & (os.O_WRONLY | os.O_RDWR) else b"r"
                log.write(mark + os.fsencode(os.path.abspath(args[0])) + b"\0")

        def prepare() -> None:
            if job.prepare:
                job.prepare()
            sys.addaudithook(note)

        run(replace(job, prepare=prepare))
        log.seek(0)
        first: dict[str, bytes] = {}
        for entry in log.read().split(b"\0")[:-1]:
            first.setdefault(os.fsdecode(entry[1:]), entry[:1])
    return [
        path
        for path, mark in first.items()
        if mark == b"r"
        and os.path.isfile(path)
        and not (path.startswith(_NOT_DATA) or path.endswith(_CODE))
    ]
