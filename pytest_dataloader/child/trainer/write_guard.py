"""Stops a script whose epoch was cut short before it saves its half-trained model.

Runs in the trainer. It hears what Python's audit events tell, and `torch.save`. Other native
writers pass unseen.
"""

from __future__ import annotations

import functools
import os
import socket
import sys
from collections.abc import Callable
from typing import Any

import torch

from pytest_dataloader.objects.exceptions import current_stack

_WRITES = os.O_WRONLY | os.O_RDWR
_REMOVALS = ("os.remove", "os.truncate", "shutil.rmtree")
_COMMANDS = ("os.system", "subprocess.Popen")


class WriteGuard:
    """Once it is on, calls `stop` before the script saves, removes or sends anything."""

    def __init__(
        self, folder: str, is_loading: Callable[[], bool], stop: Callable[[str], None]
    ) -> None:
        self._spared = ("/dev/", "/proc/", folder + os.sep)
        self._is_loading, self._stop = is_loading, stop
        self._pid = os.getpid()
        self._new_files: set[str] = set()
        self._is_on = self._is_listening = False

    def wrap_save(self) -> None:
        """Must be called before the script begins, which may take `save` out of torch by name."""
        real_save = torch.save

        @functools.wraps(real_save)
        def save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
            self._hear("open", (f, None, os.O_WRONLY))
            real_save(obj, f, *args, **kwargs)

        torch.save = torch.serialization.save = save

    def turn_on(self) -> None:
        self._is_on = True
        if not self._is_listening:
            # An audit hook cannot be removed, and slows every import, so it is added late.
            self._is_listening = True
            sys.addaudithook(self._hear)

    def turn_off(self) -> None:
        self._is_on = False

    def _hear(self, event: str, args: tuple[Any, ...]) -> None:
        deed = self._deed(event, args) if self._is_on else None
        if not deed or os.getpid() != self._pid:
            return
        # An import writes compiled files, and a dataset may fill its cache.
        importing = any(frame.file.startswith("<frozen importlib") for frame in current_stack())
        if not (importing or self._is_loading()):
            self._stop(deed)

    def _deed(self, event: str, args: tuple[Any, ...]) -> str | None:
        """What the script is about to do, if it must not."""
        if event in _COMMANDS:
            return "run a command"
        if event == "socket.connect" and args[0].family != getattr(socket, "AF_UNIX", None):
            return "open a connection"
        if event in _REMOVALS:
            return self._change_of(args[0])
        if event == "os.rename":
            return self._change_of(args[1])
        # Appending to a log loses nothing.
        if event == "open" and args[2] & _WRITES and not args[2] & os.O_APPEND:
            return self._change_of(args[0], must_be_new=bool(args[2] & os.O_EXCL))
        return None

    def _change_of(self, file: Any, must_be_new: bool = False) -> str | None:
        if not isinstance(file, str | bytes | os.PathLike):
            # It is a descriptor or a buffer.
            return None
        path = os.path.abspath(os.fsdecode(file))
        if must_be_new:
            # Temporary files are made so, and such a file cannot replace another.
            self._new_files.add(path)
        if path.startswith(self._spared) or path.endswith(".lock") or path in self._new_files:
            return None
        return f"change {path}"
