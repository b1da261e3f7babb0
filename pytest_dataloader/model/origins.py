"""Whose code a file holds."""

from __future__ import annotations

import functools
import os
import sysconfig
from typing import Literal

Origin = Literal["plugin", "torch", "python", "library", "user"]

PLUGIN = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_PYTHON = sysconfig.get_path("stdlib") + os.sep


@functools.lru_cache(maxsize=4096)
def origin_of(file: str) -> Origin:
    if file.startswith(PLUGIN):
        return "plugin"
    for folder in ("site-packages", "dist-packages"):
        _, found, rest = file.rpartition(f"{os.sep}{folder}{os.sep}")
        if found:
            return "torch" if rest.startswith(f"torch{os.sep}") else "library"
    if f"{os.sep}torch{os.sep}utils{os.sep}data{os.sep}" in file:
        return "torch"
    return "python" if file.startswith((_PYTHON, "<frozen ", "<string>")) else "user"


def is_fetcher(file: str) -> bool:
    """Whether it is the module of torch's that calls the dataset and collate_fn."""
    return file.endswith(os.path.join("_utils", "fetch.py"))


def from_here(path: str | os.PathLike[str], start: str | os.PathLike[str] = os.curdir) -> str:
    """A relative path, but for one on another of Windows' drives."""
    try:
        return os.path.relpath(path, start)
    except ValueError:
        return os.fspath(path)
