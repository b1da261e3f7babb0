"""The plugin's side of a run: the cell, its limits, and the program for the trainer."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from pytest_dataloader.model.cell import Cell
from pytest_dataloader.model.settings import Settings
from pytest_dataloader.protocol.programs import Experiment, Program, Record, Replay, Train

#: Made once, since every fetch asks for it.
_NO_CHANGES = Replay()


@dataclass(frozen=True)
class Plan:
    cell: Cell
    settings: Settings
    #: How /dev/shm is limited and measured. None leaves it alone.
    backend: str | None = None
    program: Program = field(default_factory=Train)
    #: The one rank that an extra run is about. The others run only to answer its collectives.
    focus: int | None = None
    #: The codes that a look leaves alone, since the cell's own run has been searched for them.
    unsought: tuple[str, ...] = ()
    #: A reference with no workers reads its samples on this many threads, as the real run did.
    threads: int | None = None

    def with_ranks(self, size: int) -> Plan:
        """For a script that turns out to have this many."""
        program = self.program
        if isinstance(program, Train) and size > 1:
            program = replace(program, record=program.group_record)
        settings = replace(self.settings, world_size=size)
        return replace(self, settings=settings, program=program)

    @property
    def in_group(self) -> bool:
        return self.settings.world_size > 1 or self.settings.group_of_one

    @property
    def record(self) -> Record | None:
        return self.program.record if isinstance(self.program, Train | Replay) else None

    @property
    def replay(self) -> Replay:
        """The changes of an extra run. In any other run there are none."""
        return self.program if isinstance(self.program, Replay) else _NO_CHANGES

    @property
    def experiment(self) -> Experiment:
        return self.replay.experiment

    @property
    def forced_start(self) -> str | None:
        """The method that overrules any choice of the user's code."""
        if self.settings.start_is_given and self.cell.start != "main":
            return self.cell.start
        return None

    @property
    def shm_limit(self) -> int | None:
        """One rank's share, as is the memory limit."""
        return self.settings.share(self.settings.shm) if self.backend else None

    @property
    def memory_limit(self) -> int | None:
        return self.settings.share(self.settings.memory)

    @property
    def paced(self) -> bool:
        """Whether every step waits until the prefetch is full, as it must to check a limit."""
        return bool(self.shm_limit or self.memory_limit) and not self.only_watches

    @property
    def only_watches(self) -> bool:
        """The run is the user's own, and `shm` is only the size that its /dev/shm has."""
        return self.program.only_watches

    @property
    def warm(self) -> bool:
        """Whether its workers may be warm. The trainer has the last word on each."""
        return self.cell.start == "spawn" and self.settings.spawns_warm
