"""Where something happened: in the code, and in a run. Findings and events share these."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    first_line: int = 0


@dataclass(frozen=True)
class ErrorInfo:
    """An exception, whole, as plain data."""

    type: str
    message: str
    frames: tuple[Frame, ...] = ()
    #: `module.qualname` of each class that the exception is an instance of.
    bases: tuple[str, ...] = ()
    cause: ErrorInfo | None = None
    #: Whether `cause` came from `raise ... from`, not from a raise inside `except`.
    explicit: bool = False
    #: The exceptions of a group.
    members: tuple[ErrorInfo, ...] = ()
    #: If it tells of a denied access: the real paths that it may be about, the likeliest first.
    paths: tuple[str, ...] = ()

    def chain(self) -> Iterator[ErrorInfo]:
        yield self
        if self.cause:
            yield from self.cause.chain()

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type


@dataclass(frozen=True, order=True)
class Place:
    """Where in a run a fetch happened. Places sort in the order that the loop meets them."""

    loader: int = 0
    epoch: int = 0
    #: Fetches that this process made before, in this pass.
    fetch: int = 0
    #: -1 for the trainer.
    worker: int = -1
