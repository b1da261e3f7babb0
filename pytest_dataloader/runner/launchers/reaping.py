"""The controller's end of a reaper: it starts one, hears what that tells, and dismisses it."""

from __future__ import annotations

import contextlib
import json
import select
import socket
from collections.abc import Iterator

from pytest_dataloader.child.reaper import reaper
from pytest_dataloader.system import processes


class Reaper:
    def __init__(self, pid: int, connection: socket.socket) -> None:
        self.pid, self._connection = pid, connection
        #: The processes that it has started, and the exit codes of those that have ended.
        self.started: list[int] = []
        self.codes: dict[int, int] = {}
        #: Why it could not start them.
        self.error: OSError | None = None
        self._unread = b""

    def wait(self, seconds: float | None) -> bool:
        """Waits that long, or until the reaper tells of something. False if it has hung up."""
        poller = select.poll()
        poller.register(self._connection, select.POLLIN)
        if not poller.poll(None if seconds is None else 1000 * seconds):
            return True
        try:
            data = self._connection.recv(4096)
        except ConnectionError:
            return False
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            match json.loads(line):
                case ["started", pids]:
                    self.started = pids
                case ["ended", pid, code]:
                    self.codes[pid] = code
                case ["failed", number, message]:
                    self.error = OSError(number, message)
        return bool(data)


@contextlib.contextmanager
def reaper_for(duty: reaper.Duty) -> Iterator[Reaper]:
    """When the block ends, the reaper has cleaned up. It is dismissed unless the block raises."""
    to_reaper, to_controller = socket.socketpair()
    with to_reaper:
        with to_controller:
            if (pid := processes.fork()) == 0:
                to_reaper.close()
                reaper.run(duty, to_controller)
        handle = Reaper(pid, to_reaper)
        try:
            yield handle
            with contextlib.suppress(OSError):
                to_reaper.send(b"x")
        finally:
            with contextlib.suppress(OSError):
                to_reaper.shutdown(socket.SHUT_WR)
            while handle.wait(None):
                pass
