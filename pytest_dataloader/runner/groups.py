"""Makes one trace of those of a script's processes. The monitors call this, in the controller.

A script may be a launcher with ranks, a rank with peers, or a trainer with helpers, and may start
several groups one after another. The result is about one group: that of the process which is at
fault, or else the one that loaded most.
"""

from __future__ import annotations

import math
import signal
from collections.abc import Sequence
from dataclasses import replace

from pytest_dataloader.checks.ranks import blame
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.statuses import KILLED
from pytest_dataloader.model.units import count
from pytest_dataloader.protocol.faults import CudaSimulated
from pytest_dataloader.protocol.scripts import FailedAt, ScriptCut
from pytest_dataloader.runner.trainers import TrainerWatch

#: What a process raises when one that it has started fails.
_OF_A_CHILD = (
    "ChildFailedError",
    "ProcessRaisedException",
    "ProcessExitedException",
    "CalledProcessError",
    "SystemExit",
)


def failed_helper(trainers: Sequence[TrainerWatch]) -> TrainerWatch | None:
    """A rank may fail before it has a group or a loader. That counts once its launcher fails."""
    trace = next(trainer.trace for trainer in trainers if trainer.is_first)
    is_told = bool(trace.surfaced and trace.surfaced.error.type in _OF_A_CHILD)
    # Lightning's first rank kills itself when another has failed.
    is_killed = any(state.worker < 0 and state.code == KILLED for state in trace.crashed)
    failed = (trainer for trainer in trainers if trainer.has_failed and not trainer.is_first)
    helpers = (trainer for trainer in failed if not trainer.member.trains)
    return next(helpers, None) if (is_told or is_killed) and not trace.failures else None


def culprit(candidates: Sequence[TrainerWatch]) -> TrainerWatch | None:
    """`candidates` begins with those that met a fault, in the order in which they did."""
    ordered = sorted(candidates, key=_only_suffered)
    trace = blame.culprit([trainer.trace for trainer in ordered])
    chosen = next(trainer for trainer in ordered if trainer.trace is trace)
    is_at_fault = chosen.has_failed or chosen.has_fault or trace.failures or trace.over_memory
    return chosen if is_at_fault or trace.stalled_for else None


def _only_suffered(trainer: TrainerWatch) -> tuple[bool, bool, bool, float]:
    """A launcher fails because a rank has, and it ends the other ranks with SIGTERM."""
    trace = trainer.trace
    is_launcher = trainer.is_first and not trainer.is_rank and not trace.failures
    only_waits = bool(trace.stalled_for) and not blame.is_stuck_loading(trace)
    failed = trace.last(FailedAt)
    at = failed.time if failed else trainer.died_at or math.inf
    # A fault that has not ended its trainer yet came before what it led to.
    return (
        only_waits,
        is_launcher,
        trainer.exit_code == -signal.SIGTERM,
        0 if trainer.has_fault else at,
    )


def busiest(trainers: Sequence[TrainerWatch]) -> TrainerWatch:
    """The lowest rank that loads, of the group that gave most batches."""

    def weight(trainer: TrainerWatch) -> tuple[bool, bool, bool, int, int]:
        has_loaded = bool(trainer.trace.loaders or trainer.trace.delivered)
        batches = sum(each.trace.delivered for each in group_of(trainer, trainers))
        is_main = trainer.is_first and not trainer.is_rank
        return has_loaded, trainer.is_rank, is_main, batches, -trainer.member.rank

    return max(trainers, key=weight)


def group_of(chosen: TrainerWatch, trainers: Sequence[TrainerWatch]) -> list[TrainerWatch]:
    """A rank's second process belongs to the second group of that size."""
    if not chosen.is_rank:
        return [chosen]
    alike = [
        trainer
        for trainer in trainers
        if trainer.is_rank and trainer.member.size == chosen.member.size
    ]

    def turn(trainer: TrainerWatch) -> int:
        same_rank = (other.member for other in alike if other.member.rank == trainer.member.rank)
        return sum(other.since < trainer.member.since for other in same_rank)

    return [trainer for trainer in alike if turn(trainer) == turn(chosen)]


def trace_of(chosen: TrainerWatch, trainers: Sequence[TrainerWatch]) -> Trace:
    group = group_of(chosen, trainers)
    plan = chosen.trace.plan
    if chosen.is_rank or not chosen.is_first:
        plan = plan.with_ranks(chosen.member.size)
    outside = [trainer for trainer in trainers if trainer not in group]
    # A cut anywhere leaves the model half trained.
    cuts = [ScriptCut() for trainer in trainers if trainer.trace.cut_short]
    simulated = [event for trainer in trainers for event in trainer.trace.all(CudaSimulated)]
    return replace(
        chosen.trace.having(ScriptCut, cuts).having(CudaSimulated, simulated),
        plan=plan,
        member=replace(chosen.member, name="") if chosen.is_first else chosen.member,
        others=[replace(trainer.trace, plan=plan) for trainer in group if trainer is not chosen],
        has_twin=any(_are_twins(chosen, trainer) for trainer in outside),
        # The meter reads the whole mount.
        shm_measured=max(trainer.trace.shm_measured for trainer in trainers),
        caveats=[*chosen.trace.caveats, *_left_out(chosen, group, outside)],
    )


def _are_twins(chosen: TrainerWatch, other: TrainerWatch) -> bool:
    """Whether an extra run could stop at the other's loader, where it means the chosen one's."""
    keys = [{info.key for info in trainer.trace.loaders.values()} for trainer in (chosen, other)]
    is_later_group = chosen.is_rank and other.is_rank and other.member.since > chosen.member.since
    is_same_rank = other.member.rank == chosen.member.rank
    return is_same_rank and not is_later_group and bool(keys[0] & keys[1])


def _left_out(
    chosen: TrainerWatch, group: list[TrainerWatch], outside: list[TrainerWatch]
) -> list[str]:
    caveats = []
    if loading := sum(bool(trainer.trace.loaders) for trainer in outside):
        many = count(loading, "other process", "other processes")
        caveats.append(f"the loaders of {many} were watched only for errors")
    expected = chosen.member.local_size or chosen.member.size
    if len(group) < expected and chosen.trace.finished:
        caveats.append(f"only {len(group)} of the {expected} ranks were seen")
    return caveats
