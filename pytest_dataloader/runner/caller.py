"""What the caller of a run, a test or a command, knows and wants."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from pytest_dataloader.protocol.samples import Fingerprints


@dataclass(frozen=True)
class Caller:
    #: The `time.monotonic()` by which a hang must be diagnosed.
    deadline: float | None = None
    #: Is given a few words on the run's state, several times a second.
    progress: Callable[[str], None] | None = None
    relay_output: bool = True
    #: The trainer that `trainer=auto` stands for, where both can work.
    usual_trainer: str = "fork"
    #: Whether a run that overflows /dev/shm is repeated with room, to learn all that it needs.
    sizes_overflows: bool = True
    #: Kept from one cell of a test to the next, so that a reference run need not be repeated.
    known: dict[str, Fingerprints] = field(default_factory=dict)

    def quietly(self) -> Caller:
        """For an extra run, whose output would only repeat that of the first."""
        return replace(self, relay_output=False)

    def has_time(self, seconds: float = 0.0) -> bool:
        return self.deadline is None or time.monotonic() + seconds < self.deadline
