"""Puts files and folders out of a process's reach. It must be in a mount namespace of its own."""

from __future__ import annotations

import os
from collections.abc import Iterable

from pytest_dataloader.system.libc import call

_RECURSIVE_BIND = 0x5000


def hide(hidden: Iterable[str], kept: Iterable[str]) -> None:
    """Each hidden path becomes empty. A kept one stays as it is, even below a hidden folder."""
    spellings = {spelling for path in kept for spelling in (path, os.path.realpath(path))}
    # A descriptor still leads to its file after the path has been covered.
    held = {path: os.open(path, os.O_PATH) for path in spellings if os.path.exists(path)}
    covered = {os.path.realpath(path) for path in hidden} - {os.sep}
    # A folder must come before what lies below it.
    for path in sorted({*held, *covered}, key=len):
        if path in held:
            _bring_back(path, held[path])
        elif os.path.isdir(path):
            call("mount", b"tmpfs", os.fsencode(path), b"tmpfs", 0, None)
        elif os.path.isfile(path):
            bind(os.devnull, path)
    for descriptor in held.values():
        os.close(descriptor)


def _bring_back(path: str, descriptor: int) -> None:
    if os.path.lexists(path):
        return
    original = f"/proc/self/fd/{descriptor}"
    if os.path.isdir(original):
        os.makedirs(path)
    else:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY))
    bind(original, path)


def bind(original: str, path: str) -> None:
    call("mount", os.fsencode(original), os.fsencode(path), None, _RECURSIVE_BIND, None)
