"""Tells the rank at fault from those that only waited for it. The monitor asks at a run's end."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_dataloader.checks import text
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.protocol.faults import CudaUse, ProcessState, Unguarded
from pytest_dataloader.protocol.progress import NotBegun, Phase

#: What gloo raises in a collective when another rank has died.
_PEER_IS_GONE = r"Connection (closed|reset) by peer|gloo.*(Broken pipe|Socket closed)"


def lost_a_peer(trace: Trace) -> bool:
    """The collective may be in the loop or in a callback, whose error does not surface there."""
    of_callbacks = [failure for failure in trace.failures if failure.phase == Phase.CALLBACK]
    failures = filter(None, [trace.surfaced, *of_callbacks])
    return any(text.says(failure.error, _PEER_IS_GONE) for failure in failures)


def in_collective(state: ProcessState) -> bool:
    return any(frame.file.endswith("distributed_c10d.py") for frame in state.frames)


def is_stuck_loading(trace: Trace) -> bool:
    """And not in the script's own code or in a collective, where it may wait for another rank."""
    own_code = (Phase.SOURCE, Phase.CALLBACK)
    return any(state.phase not in own_code and not in_collective(state) for state in trace.stuck)


def culprit(traces: Sequence[Trace]) -> Trace:
    """`traces` begins with those that met a fault, in the order in which they did."""
    return min(traces, key=_innocence)


def _innocence(trace: Trace) -> int:
    """The lower it is, the more this rank's trace says about why the run ended."""
    if lost_a_peer(trace):
        return 2
    loud = trace.refusal or trace.has(NotBegun) or trace.surfaced or trace.failures or trace.crashed
    if loud or trace.shm_full or trace.has(CudaUse) or trace.has(Unguarded) or trace.over_memory:
        return 0
    if trace.stalled_for:
        if any(map(in_collective, trace.stuck)):
            return 3
        at_work = any(state.phase not in (Phase.IDLE, Phase.LOOP) for state in trace.stuck)
        return 1 if at_work else 4
    return 5
