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
