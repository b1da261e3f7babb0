"""Writes an output whole or not at all, and frees a log that has been read."""

from __future__ import annotations

import contextlib
import os
import shutil
from pathlib import Path

from pytest_dataloader.system import libc

#: FALLOC_FL_KEEP_SIZE and FALLOC_FL_PUNCH_HOLE.
_PUNCH = 0x01 | 0x02


def write_whole(path: Path, text: str) -> None:
    """Makes missing folders. A link stays a link, and the file that it points to is replaced."""
    target = Path(os.path.realpath(path))
    if path.exists() and (not target.is_file() or _is_our_output(target)):
        # A device or a stream, such as /dev/stdout, must not be replaced by a file.
        with path.open("a", encoding="utf-8", errors="backslashreplace") as stream:
            stream.write(text)
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    # The draft does not take the target's name, which may be as long as a name can be.
    draft = target.with_name(f".dataloader-{os.urandom(6).hex()}")
    try:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _is_our_output(file: Path) -> bool:
    """Whether this process's standard output or error is redirected to the file."""
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(descriptor), file.stat()):
                return True
    return False


def punch_hole(descriptor: int, size: int) -> bool:
    """Frees a file's first bytes, and moves no other. False where the system cannot."""
    try:
        libc.call("fallocate", descriptor, _PUNCH, 0, size)
    except OSError:
        return False
    return True
