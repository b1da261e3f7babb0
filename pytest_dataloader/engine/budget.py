"""Decides how far a training script runs. Runs in the trainer.

Each loader's epoch ends after `batches`, so that the script goes on to its validation. The model
is then half trained, so from the first such cut the script is stopped before it changes a file.
"""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from ..model.settings import Settings
from .capture import current_stack

_WRITES = os.O_WRONLY | os.O_RDWR
_REMOVALS = ("os.remove", "os.rename", "os.truncate", "shutil.rmtree")
_COMMANDS = ("os.system", "subprocess.Popen")


@dataclass
class Account:
    """The batches of one loader, and of those that the same lines built before it."""

    given: int = 0
    #: Its passes that have neither ended nor been dropped.
    open_passes: int = 0
    #: The run's count of batches when it last gave one, and when it last began a pass.
    gave_at: int = -1
    began_at: int = -1


@dataclass
class Budget:
    settings: Settings
    accounts: list[Account] = field(default_factory=list)
    _clock: int = 0

    def _is_spent(self, account: Account) -> bool:
        batches = self.settings.batches
        return batches is not None and account.given >= batches * self.settings.epochs

    def may_begin(self, account: Account) -> bool:
        """A loader that has had its share goes again only as a part of another's epoch."""
        in_progress = (
            other.open_passes and other.gave_at > account.began_at and not self._is_spent(other)
            for other in self.accounts
        )
        allowed = not self._is_spent(account) or any(in_progress)
        account.began_at = self._clock
        return allowed

    def count(self, account: Account) -> None:
        self._clock += 1
        account.given += 1
        account.gave_at = self._clock


class WriteGuard:
    """Calls `stop` before the script saves, removes or sends anything. Logs may be appended to.

    It hears what Python's audit events tell, and `torch.save`. Other native writers pass unseen.
    """

    def __init__(
        self, folder: str, is_loading: Callable[[], bool], stop: Callable[[str], None]
    ) -> None:
        self._spared = ("/dev/", "/proc/", folder + os.sep)
        self._is_loading, self._stop = is_loading, stop
        self._pid = os.getpid()
        self._temporary: set[str] = set()
        self.is_on = True
        sys.addaudithook(self._hear)
        real_save = torch.save

        @functools.wraps(real_save)
        def save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
            self._hear("open", (f, None, os.O_WRONLY))
            real_save(obj, f, *args, **kwargs)

        torch.save = save

    def _hear(self, event: str, args: tuple[Any, ...]) -> None:
        if (deed := self._deed(event, args)) and self.is_on and os.getpid() == self._pid:
            importing = any(frame.file.startswith("<frozen importlib") for frame in current_stack())
            if not (importing or self._is_loading()):
                self.is_on = False
                self._stop(deed)

    def _deed(self, event: str, args: tuple[Any, ...]) -> str | None:
        if event in _COMMANDS:
            return "run a command"
        if event == "socket.connect":
            return None if args[0].family == socket.AF_UNIX else "open a connection"
        if event != "open" and event not in _REMOVALS:
            return None
        with contextlib.suppress(TypeError):  # It is a descriptor or a buffer, and not a path.
            path = os.path.abspath(os.fsdecode(args[1] if event == "os.rename" else args[0]))
            if event == "open" and args[2] & os.O_EXCL:
                self._temporary.add(path)
            if event == "open" and (not args[2] & _WRITES or args[2] & os.O_APPEND):
                return None
            spared = path.startswith(self._spared) or path.endswith(".lock")
            return None if spared or path in self._temporary else f"change {path}"
        return None
