"""Makes a trainer one rank of a gloo group, and keeps it in step with the others.

The trainer and the referee both call this. The ranks wait for each other through the channel's
boards, so every collective that the group sees is one of the user's own.
"""

from __future__ import annotations

import os
import sys
import time

import torch.distributed

from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.protocol.channel import TRAINER, Channel
from pytest_dataloader.protocol.plan import Plan
from pytest_dataloader.protocol.progress import Phase
from pytest_dataloader.protocol.setup import TrainerSetup
from pytest_dataloader.system import processes

_LOOPBACKS = {"linux": "lo", "darwin": "lo0"}
_POLL_SECONDS = 0.001
#: Between the seeds of two ranks, so that a script which adds its rank to one meets no other's.
_SEEDS_APART = 1_000_003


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


def seed_of(plan: Plan, rank: int) -> int:
    return plan.settings.seed + (_SEEDS_APART * (rank + 1) if plan.experiment.seeds_apart else 0)


def keep_step(channel: Channel, patience: float) -> bool:
    """Waits until every rank has come to this step, as the all-reduce of a gradient does.

    False if the late ranks have made no progress for `patience` seconds.
    """
    own = channel.slot(TRAINER)
    own.steps += 1
    ticks, moved_at = None, 0.0
    while late := [other for other in channel.others if _is_behind(other, own.steps)]:
        slots = [slot for other in late for slot in other.active().values()]
        before, ticks = ticks, [slot.ticks for slot in slots]
        if ticks != before or any(slot.phase in (Phase.BOOT, Phase.SOURCE) for slot in slots):
            moved_at = time.monotonic()
        elif time.monotonic() > moved_at + patience:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def _is_behind(other: Channel, steps: int) -> bool:
    trainer = other.slot(TRAINER)
    return bool(trainer.steps < steps and trainer.phase != Phase.DONE)


def stay(channel: Channel) -> None:
    """A rank that is done waits for the reaper. Its exit would fail the others' collectives."""
    if channel.others:
        processes.stop_hearing_of_children()
        while True:
            time.sleep(60)
