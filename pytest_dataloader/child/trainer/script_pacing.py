"""Sets up and paces a script's loaders, as its `Observer` with taps. Runs in the trainer.

A script's ranks need not iterate the same loaders: one may validate alone. So under a limit a rank
keeps step only with those that are in the same pass, which each shows on its board.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import sys
import time
import zlib
from dataclasses import replace
from typing import Any

import torch.distributed
from torch.optim.optimizer import register_optimizer_step_post_hook

from pytest_dataloader.child.trainer import group
from pytest_dataloader.child.trainer.cell_loader import CellLoader
from pytest_dataloader.child.trainer.pacing import PacedPass, Pacer
from pytest_dataloader.model import changes
from pytest_dataloader.objects.graph import attributes, is_a
from pytest_dataloader.objects.loaders import samplers, sources
from pytest_dataloader.protocol.channel import TRAINER, Channel
from pytest_dataloader.protocol.descendants import ScriptChannel
from pytest_dataloader.protocol.programs import Train
from pytest_dataloader.protocol.progress import DatasetLength, Trained

#: A slot's `steps` holds a number for the pass above these bits, and the step in them.
_STEP_BITS = 31
#: The steps of a pass that come before its first batch.
_OPENING_STEPS = 2
#: A rank that does other work is waited for this long, once in each pass.
_ARRIVAL_SECONDS = 2.0


class ScriptObserver:
    def __init__(self, pacer: Pacer) -> None:
        self._pacer, self._reporter = pacer, pacer.reporter
        self._loaders: dict[int, CellLoader] = {}
        self._hears_steps = False

    def prepare(self, loader: Any, number: int, key: str) -> None:
        """What the script's loop holds is measured, where that can be done."""
        plan = self._reporter.plan
        cell_loader = self._loaders[number] = CellLoader(loader, number, default_workers=0)
        held = 2 if plan.backend == "estimated" else 1
        cell_loader.info = replace(cell_loader.info, held=held, stage=number, key=key)
        if plan.in_group:
            self._describe_share(cell_loader)

    def _describe_share(self, cell_loader: CellLoader) -> None:
        """For the checks across ranks."""
        loader, info = cell_loader.loader, cell_loader.info
        sampling = samplers.sampling_of(sources.Loader(loader, loader))
        cell_loader.info = replace(info, sampling=replace(sampling, is_ours=False))
        if not isinstance(self._reporter.plan.program, Train):
            return
        if not info.stream and sources.asks_for_length(loader):
            with contextlib.suppress(Exception):
                self._reporter.emit(DatasetLength(info.number, len(loader.dataset)))
        if not self._hears_steps:
            self._hears_steps = True
            hear_steps(self._pacer)

    def forget(self, number: int) -> None:
        gone = self._loaders.pop(number, None)
        if self._pacer.current and self._pacer.current.cell_loader is gone:
            # The script may count on its dataset being freed with the loader.
            self._reporter.roots = {}

    def new_pass(self, loader: Any, number: int, epoch: int) -> PacedPass:
        cell_loader = self._loaders[number]
        if open_passes := self._pacer.open_passes:
            # It runs in the middle of another loader's epoch.
            cell_loader.info = replace(cell_loader.info, stage=open_passes[0].stage)
        return _ScriptPass(self._pacer, cell_loader, epoch)


class _ScriptPass(PacedPass):
    def __init__(self, pacer: Pacer, cell_loader: CellLoader, epoch: int) -> None:
        super().__init__(pacer, cell_loader, epoch)
        self._number = zlib.crc32(f"{cell_loader.info.key} {epoch}".encode())
        self._waits = 0

    def _wait_for_ranks(self) -> None:
        if self._reporter.plan.paced and self._reporter.plan.in_group:
            self._waits += 1
            self._pacer.wait(self._keep_step)

    def _keep_step(self) -> bool:
        channel = self._reporter.channel
        assert isinstance(channel, ScriptChannel)
        step = _OPENING_STEPS + self.batches if self.batches else self._waits
        self._reporter.slot.steps = self._number << _STEP_BITS | step
        peers, patience = channel.peers(), self._reporter.plan.settings.stall / 2
        # Only before a pass's first step may a rank still be on its way to that pass.
        arrival = time.monotonic() + (_ARRIVAL_SECONDS if self._waits == 1 else 0)

        def late() -> list[Channel]:
            may_arrive = time.monotonic() < arrival
            return [peer for peer in peers if self._is_late(peer, step, may_arrive)]

        return group.wait_for_ranks(late, max(patience, arrival - time.monotonic()))

    def _is_late(self, peer: Channel, step: int, may_arrive: bool) -> bool:
        if not (trainer := peer.active().get(TRAINER)):
            return False
        number, its_step = divmod(trainer.steps, 1 << _STEP_BITS)
        return bool(its_step < step) if number == self._number else may_arrive

    def _let_go(self) -> None:
        # A forked worker drops its copy of a pass too.
        is_own = self._reporter.pid == os.getpid()
        if is_own and self._reporter.slot.steps >> _STEP_BITS == self._number:
            self._reporter.slot.steps = 0
        super()._let_go()


# Which passes of a script's rank train its model.
#
# Healthy code often evaluates all the data on every rank, in a fixed order. And ranks that each
# hold a part of one model must read the same data. So the checks across ranks need to know both.


@changes.tap(
    "In a script's rank, torch's hook for optimizers tells which loaders train the model.",
    test="test_what_healthy_code_does_too_is_a_caveat",
)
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
    return any(each and each.size() == torch.distributed.get_world_size() for each in groups)
