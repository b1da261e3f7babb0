"""Makes a trainer one rank of a gloo group, and keeps it in step with the others.

The trainer and the referee both call this. The ranks wait for each other through the channel's
boards, so every collective that the group sees is one of the user's own.
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable

import torch.distributed

from pytest_dataloader.model import changes
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.protocol import stalls
from pytest_dataloader.protocol.channel import TRAINER, Channel, Slot
from pytest_dataloader.protocol.plan import Plan
from pytest_dataloader.protocol.progress import Phase
from pytest_dataloader.protocol.setup import TrainerSetup
from pytest_dataloader.system import processes

_LOOPBACKS = {"linux": "lo", "darwin": "lo0"}
#: Between the seeds of two ranks, so that a script which adds its rank to one meets no other's.
_SEEDS_APART = 1_000_003


@changes.condition(
    "`world_size` gives each trainer torchrun's variables and a gloo group. Fresh ranks differ in "
    "their hash seed, as under torchrun.",
    test="test_each_rank_is_set_up_as_by_torchrun",
)
def join(setup: TrainerSetup) -> None:
    """Does what torchrun and `init_process_group` do. The ranks meet in a file, not at a port."""
    plan, rank = setup.process.plan, setup.process.rank
    if not plan.in_group:
        return
    size = plan.settings.world_size
    if not torch.distributed.is_available():
        raise UsageError("world_size needs torch.distributed, which this build of torch lacks")
    if torch.distributed.is_initialized():
        raise UsageError(
            "world_size makes the process group, and there is one already: remove the call of "
            "init_process_group from the test and from what it imports"
        )
    set_variables(setup)
    if loopback := _LOOPBACKS.get(sys.platform):
        os.environ["GLOO_SOCKET_IFNAME"] = loopback
    store = torch.distributed.FileStore(os.path.join(setup.process.folder, "group"), size)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=size)


def set_variables(setup: TrainerSetup) -> None:
    """A fresh trainer calls this before it imports the user's modules, which may read them."""
    if not setup.process.plan.in_group:
        return
    rank, size = str(setup.process.rank), str(setup.process.plan.settings.world_size)
    os.environ.update(
        dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), rank),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), size),
        GROUP_RANK="0",
        GROUP_WORLD_SIZE="1",
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(setup.port),
    )
    if not setup.process.has_gpu:
        # As `accelerate launch --cpu` does. With no GPU, accelerate would else ignore the group.
        os.environ.setdefault("ACCELERATE_USE_CPU", "true")


def seed_of(plan: Plan, rank: int) -> int:
    return plan.settings.seed + (_SEEDS_APART * (rank + 1) if plan.experiment.seeds_apart else 0)


@changes.condition(
    "Ranks take their steps together, as a gradient's all-reduce makes them, so their peaks fall "
    "together.",
    test="test_the_ranks_share_one_shm",
)
def keep_step(channel: Channel, patience: float) -> bool:
    """Waits until every rank has come to this step, as the all-reduce of a gradient does.

    False if the late ranks have made no progress for `patience` seconds.
    """
    own = channel.slot(TRAINER)
    own.steps += 1
    return wait_for_ranks(
        lambda: [other for other in channel.others if _is_behind(other, own.steps)], patience
    )


def wait_for_ranks(late: Callable[[], list[Channel]], patience: float) -> bool:
    def slots() -> list[Slot] | None:
        ranks = late()
        return [slot for rank in ranks for slot in rank.active().values()] if ranks else None

    return stalls.wait_for(slots, patience, lambda slot: slot.phase in (Phase.BOOT, Phase.SOURCE))


def _is_behind(other: Channel, steps: int) -> bool:
    trainer = other.slot(TRAINER)
    return bool(trainer.steps < steps and trainer.phase != Phase.DONE)


@changes.condition(
    "A rank that is done stays, since training goes on. Its exit would fail a collective that "
    "should hang.",
    test="test_a_skipped_collective_is_a_hang_with_every_stack",
)
def stay(channel: Channel) -> None:
    """A rank that is done waits for the reaper. Its exit would fail the others' collectives."""
    if channel.others:
        processes.stop_hearing_of_children()
        while True:
            time.sleep(60)
