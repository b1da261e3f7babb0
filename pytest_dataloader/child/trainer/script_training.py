"""A tap that tells which passes of a script's rank train its model. Runs in the trainer.

Healthy code often evaluates all the data on every rank, in a fixed order. And ranks that each hold
a part of one model must read the same data. So the checks across ranks need to know both.
"""

from __future__ import annotations

import functools
import gc
import sys
from typing import Any

import torch.distributed
from torch.optim.optimizer import register_optimizer_step_post_hook

from pytest_dataloader.child.trainer.pacing import Pacer
from pytest_dataloader.objects.graph import attributes, is_a
from pytest_dataloader.protocol.progress import Trained


def hear_steps(pacer: Pacer) -> None:
    told: list[object] = [None]
    is_data_parallel = functools.cache(_is_data_parallel)

    def after_step(*_: Any) -> None:
        one_pass = pacer.current
        if one_pass and one_pass is not told[0] and one_pass in pacer.open_passes:
            told[0] = one_pass
            number = one_pass.cell_loader.info.number
            pacer.reporter.emit(Trained(number, one_pass.epoch, is_data_parallel()))

    register_optimizer_step_post_hook(after_step)


def _is_data_parallel() -> bool:
    """Whether a DDP or FSDP wrapper spans all ranks."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False
    kinds = [torch.nn.parallel.DistributedDataParallel]
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        kinds.append(fsdp.FullyShardedDataParallel)
    wrappers = (each for each in gc.get_objects() if is_a(each, tuple(kinds)))
    groups = (attributes(wrapper).get("process_group") for wrapper in wrappers)
    return any(group and group.size() == torch.distributed.get_world_size() for group in groups)
