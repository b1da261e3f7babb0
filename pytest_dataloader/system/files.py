"""Operations on files that the standard library lacks."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from pytest_dataloader.model.output_paths import is_stream
from pytest_dataloader.system import libc

#: FALLOC_FL_KEEP_SIZE and FALLOC_FL_PUNCH_HOLE.
_PUNCH = 0x01 | 0x02


def write_whole(path: Path, text: str) -> None:
    """Makes missing folders. A link stays a link, and the file that it points to is replaced."""
    target = Path(os.path.realpath(path))
    if is_stream(path):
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


def punch_hole(descriptor: int, size: int) -> bool:
    """Frees a file's first bytes, and moves no other. False where the system cannot."""
    try:
        libc.call("fallocate", descriptor, _PUNCH, 0, size)
    except OSError:
        return False
    return True


def entries_below(folder: str) -> Iterator[tuple[str, os.stat_result]]:
    """Follows no link. A folder comes before what is in it, and is read only after that."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):
                yield entry.path, entry.stat(follow_symlinks=False)
            if entry.is_dir(follow_symlinks=False):
                yield from entries_below(entry.path)


def remove_tree(path: str) -> None:
    """Removes a file or a folder of ours, with any read-only folders in it."""
    with contextlib.suppress(OSError):
        os.unlink(path)
    shutil.rmtree(path, ignore_errors=True)
    for inner, found in entries_below(path):
        if stat.S_ISDIR(found.st_mode):
            with contextlib.suppress(OSError):
                os.chmod(inner, 0o700)
    shutil.rmtree(path, ignore_errors=True)
