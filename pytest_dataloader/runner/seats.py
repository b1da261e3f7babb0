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
from pytest_dataloader.runner.seat_watch import SeatWatch

#: What a process raises when one that it has started fails.
_OF_A_CHILD = (
    "ChildFailedError",
    "ProcessRaisedException",
    "ProcessExitedException",
    "CalledProcessError",
    "SystemExit",
)


def failed_helper(seats: Sequence[SeatWatch]) -> SeatWatch | None:
    """A rank may fail before it has a group or a loader. That counts once its launcher fails."""
    trace = next(seat.trace for seat in seats if seat.is_first)
    is_told = bool(trace.surfaced and trace.surfaced.error.type in _OF_A_CHILD)
    # Lightning's first rank kills itself when another has failed.
    is_killed = any(state.worker < 0 and state.code == KILLED for state in trace.crashed)
    failed = (seat for seat in seats if seat.has_failed and not seat.is_first)
    helpers = (seat for seat in failed if not seat.member.trains)
    return next(helpers, None) if (is_told or is_killed) and not trace.failures else None


def culprit(candidates: Sequence[SeatWatch]) -> SeatWatch | None:
    """`candidates` begins with those that met a fault, in the order in which they did."""
    ordered = sorted(candidates, key=_only_suffered)
    trace = blame.culprit([seat.trace for seat in ordered])
    chosen = next(seat for seat in ordered if seat.trace is trace)
    is_at_fault = chosen.has_failed or chosen.has_fault or trace.failures or trace.over_memory
    return chosen if is_at_fault or trace.stalled_for else None


def _only_suffered(seat: SeatWatch) -> tuple[bool, bool, bool, float]:
    """A launcher fails because a rank has, and it ends the other ranks with SIGTERM."""
    trace = seat.trace
    is_launcher = seat.is_first and not seat.is_rank and not trace.failures
    only_waits = bool(trace.stalled_for) and not blame.is_stuck_loading(trace)
    at = trace.failed_at or seat.died_at or math.inf
    # A fault that has not ended its trainer yet came before what it led to.
    return only_waits, is_launcher, seat.exit_code == -signal.SIGTERM, 0 if seat.has_fault else at


def busiest(seats: Sequence[SeatWatch]) -> SeatWatch:
    """The lowest rank that loads, of the group that gave most batches."""

    def weight(seat: SeatWatch) -> tuple[bool, bool, bool, int, int]:
        has_loaded = bool(seat.trace.loaders or seat.trace.delivered)
        batches = sum(each.trace.delivered for each in group_of(seat, seats))
        is_main = seat.is_first and not seat.is_rank
        return has_loaded, seat.is_rank, is_main, batches, -seat.member.rank

    return max(seats, key=weight)


def group_of(chosen: SeatWatch, seats: Sequence[SeatWatch]) -> list[SeatWatch]:
    """A rank's second process belongs to the second group of that size."""
    if not chosen.is_rank:
        return [chosen]
    alike = [seat for seat in seats if seat.is_rank and seat.member.size == chosen.member.size]

    def turn(seat: SeatWatch) -> int:
        same_rank = (other.member for other in alike if other.member.rank == seat.member.rank)
        return sum(other.since < seat.member.since for other in same_rank)

    return [seat for seat in alike if turn(seat) == turn(chosen)]


def trace_of(chosen: SeatWatch, seats: Sequence[SeatWatch]) -> Trace:
    group = group_of(chosen, seats)
    plan = chosen.trace.plan
    if chosen.is_rank or not chosen.is_first:
        plan = plan.with_ranks(chosen.member.size)
    outside = [seat for seat in seats if seat not in group]
    return replace(
        chosen.trace,
        plan=plan,
        member=replace(chosen.member, name="") if chosen.is_first else chosen.member,
        others=[replace(seat.trace, plan=plan) for seat in group if seat is not chosen],
        has_twin=any(_are_twins(chosen, seat) for seat in outside),
        # The meter reads the whole mount, and a cut anywhere leaves the model half trained.
        shm_measured=max(seat.trace.shm_measured for seat in seats),
        script_was_cut=any(seat.trace.cut_short for seat in seats),
        cuda_was_simulated=any(seat.trace.cuda_was_simulated for seat in seats),
        caveats=[*chosen.trace.caveats, *_left_out(chosen, group, outside)],
    )


def _are_twins(chosen: SeatWatch, other: SeatWatch) -> bool:
    """Whether an extra run could stop at the other's loader, where it means the chosen one's."""
    keys = [{info.key for info in seat.trace.loaders.values()} for seat in (chosen, other)]
    is_later_group = chosen.is_rank and other.is_rank and other.member.since > chosen.member.since
    is_same_rank = other.member.rank == chosen.member.rank
    return is_same_rank and not is_later_group and bool(keys[0] & keys[1])


def _left_out(chosen: SeatWatch, group: list[SeatWatch], outside: list[SeatWatch]) -> list[str]:
    caveats = []
    if loading := sum(bool(seat.trace.loaders) for seat in outside):
        many = count(loading, "other process", "other processes")
        caveats.append(f"the loaders of {many} were watched only for errors")
    expected = chosen.member.local_size or chosen.member.size
    if len(group) < expected and chosen.trace.finished:
        caveats.append(f"only {len(group)} of the {expected} ranks were seen")
    return caveats
