"""A run that made no progress for `stall` seconds, or until the loader's own timeout.

A lost batch and a dead worker also stall the loop, so their checks come before this one.
"""

from __future__ import annotations

from collections.abc import Iterator

from pytest_dataloader.checks import provenance, text
from pytest_dataloader.checks.errors import hidden
from pytest_dataloader.checks.ranks import blame
from pytest_dataloader.checks.registry import Check
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.protocol.faults import Hidden, ProcessState
from pytest_dataloader.protocol.progress import Phase
from pytest_dataloader.protocol.stalls import TRANSFER_STALLS

#: Further workers are most often stuck in the same place, so their stacks add only length.
_MOST_STACKS = 8
_FOR_ANY_WAIT = (
    "Find what the last frame waits for. A timeout on that wait turns the hang into an "
    "error that can be handled. If it is only slow, raise the `stall` setting."
)
_FOR_A_START = (
    "Raise the loader's timeout, which also counts the time that a worker takes to start."
)
_FOR_A_TRANSFER = (
    f"A read that moves bytes gets {TRANSFER_STALLS} times the `stall` setting, within the "
    "test's timeout. Raise those, or fill the cache beforehand."
)
_FOR_A_COLLECTIVE = (
    "That is a collective, which returns only when every rank has called it. Have all ranks "
    "make the same calls in the same order, outside any test of the rank, and in the training "
    "process: a worker cannot use its trainer's process group."
)


def pytest_dataloader_checks() -> list[Check]:
    return [Check("hang", hang, is_cause=True, order=70, tried_alone=("hang",))]


def hang(trace: Trace) -> Finding | None:
    if not (trace.stuck or trace.stalled_for):
        return None
    stuck = _stuck_in(trace)
    first = next(iter(stuck), ProcessState(-1, Phase.LOOP))
    waited = "the loader's timeout"
    if trace.stalled_for:
        waited = f"{trace.stalled_for:.1f} s"
    sentence = (
        f"no progress for {waited}: {text.process(first.worker)} is stuck "
        f"{text.doing(trace, first)}"
    )
    fix = _FOR_A_COLLECTIVE if trace.others and blame.in_collective(first) else _FOR_ANY_WAIT
    if not trace.stalled_for and first.phase == Phase.BOOT:
        fix = _FOR_A_START
    hidden_error = []
    if trace.was_transferring:
        sentence += ", and still moves bytes"
        fix = _FOR_A_TRANSFER
    if caught := next(
        (each for each in trace.all(Hidden) if each.place.worker == first.worker), None
    ):
        sentence += f", where it catches {caught.error.type} and goes on"
        hidden_error = hidden.evidence(caught, "The read hides this error")
        fix = hidden.FIX_FOR_RETRIES
    return text.finding(
        "hang",
        trace,
        sentence,
        *_stacks(trace),
        provenance.evidence(first.sample),
        *hidden_error,
        fixes=[fix],
        indices=list(first.indices),
        worker=text.worker_of(first.worker),
        _request=first.request,
        _place=first.place,
        _needs_cause=fix == _FOR_ANY_WAIT,
        **provenance.facts(first.sample),
    )


def _stuck_in(trace: Trace) -> list[ProcessState]:
    """The trainer goes last, since as a rule it only waits for a worker."""
    return sorted(trace.stuck, key=lambda state: (state.worker < 0, state.place))


def _stacks(trace: Trace) -> Iterator[str]:
    for rank in [trace, *trace.others]:
        whose = f"rank {rank.rank}, " if trace.others else ""
        if trace.others and rank.finished:
            yield text.block(f"rank {rank.rank} has finished loading")
        for state in _stuck_in(rank)[: max(1, _MOST_STACKS // len(trace.group))]:
            yield _stack_of(rank, state, whose)


def _stack_of(trace: Trace, state: ProcessState, whose: str) -> str:
    frames = text.stack(state.frames) or ["(no Python stack)"]
    heading = f"{whose}{text.process(state.worker)}, {text.doing(trace, state)}:"
    return text.block(heading, text.block(*frames))
