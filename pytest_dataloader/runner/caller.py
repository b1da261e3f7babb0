"""What the caller of a run, a test or a command, knows and wants."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace


def _print(sentence: str) -> None:
    print(f"pytest-dataloader: {sentence}", file=sys.stderr, flush=True)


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
    #: Whether a failure is followed by the experiments that look for its cause.
    explains: bool = True
    #: The `time.monotonic()` at which a run is ended, whatever it is doing.
    stop_at: float | None = None
    #: Kept from one cell of a test to the next, so that a reference run need not be repeated.
    known: dict[str, int] = field(default_factory=dict)
    #: Kept in the same way: the faults that cells with no warm workers have shown.
    faults: set[Hashable] = field(default_factory=set)
    #: And the ways of loading in which a second epoch has shown nothing.
    sound_epochs: set[Hashable] = field(default_factory=set)
    #: The looks that have been made for the present cell.
    looks: list[str] = field(default_factory=list)
    #: Is given a sentence on each file that was open for writing in a process that was killed.
    name_file: Callable[[str], None] = _print

    @contextlib.contextmanager
    def collecting_files(self) -> Iterator[tuple[Caller, list[str]]]:
        """For a result's caveats. If an error leaves no result, the files are named as before."""
        sentences: list[str] = []
        try:
            yield replace(self, name_file=sentences.append), sentences
        except BaseException:
            for sentence in dict.fromkeys(sentences):
                self.name_file(sentence)
            raise

    def quietly(self) -> Caller:
        """For an extra run, whose output would only repeat that of the first."""
        return replace(self, relay_output=False)

    def has_time(self, seconds: float = 0.0) -> bool:
        is_in_time = self.deadline is None or time.monotonic() + seconds < self.deadline
        return is_in_time and not self.must_stop()

    def must_stop(self) -> bool:
        return self.stop_at is not None and time.monotonic() > self.stop_at
