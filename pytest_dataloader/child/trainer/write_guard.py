"""Stops a script whose epoch was cut short before it saves its half-trained model."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import sys
from collections.abc import Callable
from typing import Any

import torch

from pytest_dataloader.objects.exceptions import current_stack

_WRITES = os.O_WRONLY | os.O_RDWR
_REMOVALS = ("os.remove", "os.rename", "os.truncate", "shutil.rmtree")
_COMMANDS = ("os.system", "subprocess.Popen")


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
