"""What passes between the warm templates, the controller and a trainer."""

from __future__ import annotations

import pickle
import socket
import struct
from dataclasses import dataclass
from typing import Any

from pytest_dataloader.system.inheritance import Inheritance

NUMBER = struct.Struct("<q")
RUN_IS_OVER = b"x"


def send(connection: socket.socket, message: object) -> None:
    data = pickle.dumps(message)
    connection.sendall(NUMBER.pack(len(data)) + data)


def receive(connection: socket.socket) -> Any:
    """Raises `EOFError` if the other end has hung up."""
    (size,) = NUMBER.unpack(_read(connection, NUMBER.size))
    return pickle.loads(_read(connection, size))


def _read(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := connection.recv(size - len(data))):
            raise EOFError
        data += more
    return data


@dataclass(frozen=True)
class Ready:
    """A template's answer when it has imported all that it will."""

    #: The variables that its imports read from `os.environ`.
    variables: frozenset[str] = frozenset()
    seconds: float = 0.0
    #: What an import raised.
    error: str | None = None


@dataclass(frozen=True)
class Templates:
    """What a trainer knows of the templates."""

    #: The descriptors through which it asks them for workers.
    sockets: tuple[int, ...]
    inheritance: Inheritance
    #: The variables that they read while they started. None says that any may have been read.
    variables: frozenset[str] | None
    #: How long they took to start, which is about what a cold worker takes.
    seconds: float

    def change_in(self, later: Inheritance) -> str | None:
        return self.inheritance.change_in(later, self.variables)


@dataclass(frozen=True)
class WorkerRequest:
    """What a worker would have got from its parent through exec."""

    code: str
    descriptors: list[int]
    folder: str
    environment: dict[str, str]
    open_files: tuple[int, int]
    umask: int
    parent: int
    #: Whether it must join its parent's mount namespace.
    joins_namespace: bool


@dataclass(frozen=True)
class Spawned:
    """An event: a trainer has spawned a worker, in a run whose workers were to be warm."""

    #: None if it is warm.
    why_cold: str | None
