"""What a trainer and the supervisor send to the warm template."""

from __future__ import annotations

import struct
from dataclasses import dataclass

NUMBER = struct.Struct("<q")
RUN_IS_OVER = b"x"


@dataclass(frozen=True)
class WorkerRequest:
    """What a worker would have got from its parent through exec."""

    code: str
    descriptors: list[int]
    folder: str
    environment: dict[str, str]
    open_files: tuple[int, int]
    #: The process whose mount namespace it must join.
    namespace_of: int | None
