"""What each process of a run is told when it starts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from pytest_dataloader.model.places import Place
from pytest_dataloader.objects import import_effects
from pytest_dataloader.protocol.channel import TRAINER
from pytest_dataloader.protocol.container import Container
from pytest_dataloader.protocol.plan import Plan
from pytest_dataloader.protocol.setup import ProcessSetup, TrainerSetup


@dataclass(frozen=True)
class ProcessSetup:
    """All that a process needs to join a run."""

    folder: str
    plan: Plan
    gpu: bool
    modules: Mapping[str, str] = field(default_factory=dict)
    slot: int = TRAINER
    place: Place = field(default_factory=Place)
    has_before_epoch: bool = False
    in_script: bool = False
    #: How this worker was started.
    start: str | None = None
    #: The trainer may lack an OpenMP pool that it would have in training.
    lost_openmp: bool = False


#: Marks a hash seed that the plugin chose for a fresh trainer, and that its workers must not get.
OWN_HASH_SEED = "DATALOADER_OWN_HASH_SEED"


@dataclass(frozen=True)
class TrainerSetup:
    """What the trainer is told besides the job."""

    setup: ProcessSetup
    container: Container
    #: The socket to the warm template.
    template_socket: int | None = None
    #: For a fork: the user's modules whose import changed the process.
    effects: dict[str, import_effects.Effects] = field(default_factory=dict)
    #: For a fork: whether it may run parallel operations, since it has no OpenMP pool.
    openmp_is_safe: bool = True
