"""Reads what a script printed. That may be of any length, so it is searched where it lies."""

from __future__ import annotations

import mmap
import re
from collections.abc import Sequence
from dataclasses import dataclass

from pytest_dataloader.repro.proofs.loud import NO_GPU

_LONGEST_LINE = 200
#: These errors mean that the script was written wrongly, unless one is the fault itself.
_BROKEN = re.compile(rb"^(ImportError|ModuleNotFoundError|NameError|SyntaxError): ", re.M)
_ERROR_LINE = re.compile(rb"^[\w.]{1,200}(?:Error|Exception)\b.{0,%d}" % _LONGEST_LINE, re.M)


@dataclass(frozen=True)
class Ending:
    #: None if it did not end.
    status: int | None
    #: Why this is not the fault that the signs describe.
    objection: str | None
    #: The last that names an error, if there is one.
    last_line: str
    lacked_gpu: bool


def ending_of(path: str, status: int | None, signs: Sequence[str]) -> Ending:
    with open(path, "a+b") as file:
        length = file.tell()
        # The status may be a sign too.
        file.write(f"\nstatus {status}".encode())
        file.flush()
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as output:
            last_line = _last_line(output, length) or f"status {status}"
            objection = None
            if status is None:
                objection = "it did not end"
            elif status == 0:
                objection = "it did not fail"
            elif not _shows(output, signs):
                objection = f"it failed in another way: {last_line}"
            return Ending(status, objection, last_line, _has(output, NO_GPU))


def _has(output: mmap.mmap, sign: str) -> bool:
    return bool(re.search(sign.encode(), output, re.M))


def _shows(output: mmap.mmap, signs: Sequence[str]) -> bool:
    broken = _BROKEN.search(output)
    if broken and broken[1].decode() not in signs:
        return False
    return all(_has(output, sign) for sign in signs)


def _last_line(output: mmap.mmap, length: int) -> str:
    lines = _ERROR_LINE.findall(output)
    if not lines:
        lines = output[max(0, length - _LONGEST_LINE) : length].strip().splitlines()
    return str(lines[-1][:_LONGEST_LINE].decode(errors="replace")) if lines else ""
