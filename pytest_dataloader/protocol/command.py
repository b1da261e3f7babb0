"""A program that a reaper runs for the controller. A reproducer is verified as one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Mounts:
    """The program has its own /dev/shm, and finds the `hidden` paths empty."""

    hidden: tuple[str, ...] = ()
    #: These stay within its reach, even below a hidden folder.
    kept: tuple[str, ...] = ()


@dataclass(frozen=True)
class Command:
    arguments: tuple[str, ...]
    cwd: str
    environment: Mapping[str, str]
    #: The file that takes both of its output streams.
    output: str
    #: None where nothing may be mounted.
    mounts: Mounts | None
