"""The ways to limit and measure shared memory, behind one protocol. None of them imports torch."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Protocol

from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.system.shm import emulated, tmpfs

SHM = tmpfs.SHM


class Meter(Protocol):
    def used(self) -> int | None:
        """Bytes in use now by the run's processes, or None if they cannot be measured."""


class _Unmetered:
    def used(self) -> None:
        return None


def meter_for(backend: str | None, folder: str, pids: Callable[[], Iterable[int]]) -> Meter:
    if backend == "tmpfs":
        return tmpfs.Meter()
    return emulated.Meter(folder, pids) if backend == "emulated" else _Unmetered()


def choose(asked: str) -> tuple[str, str | None]:
    """The backend to use, and why `auto` could not take a better one."""
    obstacles = {"tmpfs": tmpfs.obstacle, "emulated": emulated.obstacle}
    if asked != "auto":
        if asked in obstacles and (obstacle := obstacles[asked]()):
            raise UsageError(f"shm_backend={asked} cannot work here: {obstacle}")
        return asked, None
    if not (why := tmpfs.obstacle()):
        return "tmpfs", None
    if not emulated.obstacle():
        return "emulated", why
    return "estimated", emulated.obstacle()
