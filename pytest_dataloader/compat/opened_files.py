"""Tells of each file that Python opens. Native code opens files unheard.

An audit hook cannot be removed, so a process has one, and its listeners come and go.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import pathlib
import sys
from collections.abc import Callable
from typing import Any

from pytest_dataloader.compat import patches
from pytest_dataloader.model.origins import origin_of

#: Is given the path as the code wrote it, and the flags of `os.open`.
Listener = Callable[[str, int], None]

#: An import in the middle of a read opens these.
_CODE = (".py", ".pyc")
#: A longer string is a text, and no path.
_LONGEST_PATH = 1024

_listeners: dict[type, Listener] = {}


def listen(owner: type, listener: Listener) -> None:
    """It takes the place of the owner's earlier listener."""
    _install()
    _listeners[owner] = listener


def stop(owner: type) -> None:
    _listeners.pop(owner, None)


def as_path(value: Any) -> str | None:
    """Runs none of the user's code, as `isinstance` could."""
    if type(value) in (str, bytes) and len(value) > _LONGEST_PATH:
        return None
    if type(value) in (str, bytes) or issubclass(type(value), pathlib.PurePath):
        return os.fsdecode(value)
    return None


def may_be_data(path: str) -> bool:
    is_code = path.endswith(_CODE) or "__pycache__" in path
    return not is_code and origin_of(path) == "user"


@functools.cache
def _install() -> None:
    sys.addaudithook(_hear)


def _hear(event: str, args: tuple[Any, ...]) -> None:
    if event == "open" and _listeners:
        # Near the recursion limit this fails, and the error must be left to the user's own code.
        with contextlib.suppress(RecursionError, ctypes.ArgumentError):
            patches.attempt(_tell, *args)


def _tell(file: Any, mode: Any, flags: int) -> None:
    if path := as_path(file):
        for listener in list(_listeners.values()):
            listener(path, flags)
