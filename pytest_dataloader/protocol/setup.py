"""What each process of a run is told when it starts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pytest_dataloader.model.places import Place
from pytest_dataloader.protocol.channel import TRAINER, Channel
from pytest_dataloader.protocol.container import Container
from pytest_dataloader.protocol.descendants import FIRST, ScriptChannel, WatchedChannel
from pytest_dataloader.protocol.plan import Plan
from pytest_dataloader.protocol.warm_requests import Templates


@dataclass(frozen=True)
class ProcessSetup:
    """All that a trainer or a worker needs to join a run. A worker's is a copy of its trainer's."""

    #: The run's folder, which holds the channel.
    folder: str
    plan: Plan
    has_gpu: bool
    module_files: Mapping[str, str]
    in_script: bool
    #: The trainer is a fork of the test process.
    is_forked: bool = False
    #: The trainer may lack an OpenMP pool that it would have in training.
    lost_openmp: bool = False
    rank: int = 0
    #: In a script: which of its processes this is, or is a worker of.
    member: int = FIRST
    #: Its place on the channel's board.
    slot: int = TRAINER
    place: Place = field(default_factory=Place)
    #: How this worker was started.
    start: str | None = None
    #: It is a process of a loader that is not torch's.
    is_foreign: bool = False
    #: The trainer's `SampleHooks`, if the user gave `sample_id` or `each_sample`.
    hooks: Any = None

    def open_channel(self) -> Channel:
        if self.plan.only_watches:
            return WatchedChannel(self.folder, self.member)
        if self.in_script:
            return ScriptChannel(self.folder, self.member)
        return Channel(self.folder, self.rank, range(self.plan.settings.world_size))


@dataclass(frozen=True)
class TrainerSetup:
    """What the trainer is told besides the job."""

    process: ProcessSetup
    container: Container = field(default_factory=Container)
    #: Where it gets warm workers from.
    templates: Templates | None = None
    #: With several ranks: a port that was free, for code that reads torchrun's variables.
    port: int = 0

    def for_rank(self, rank: int) -> TrainerSetup:
        return replace(self, process=replace(self.process, rank=rank))
