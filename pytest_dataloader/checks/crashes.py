"""A process that died before the loop had its batches. `endings` has those that died later.

A full /dev/shm also kills with SIGBUS, and its check comes before this one.
"""

from __future__ import annotations

from pytest_dataloader.checks import faults, provenance, text
from pytest_dataloader.checks.registry import on_trace
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.model.statuses import BUS_ERROR, KILLED, exit_status, was_chosen
from pytest_dataloader.protocol.faults import ProcessState
from pytest_dataloader.protocol.progress import Phase

_FIXES: dict[int, str] = {
    BUS_ERROR: "Fix: /dev/shm had room, so shared memory is not the cause, whatever torch's "
    "message says. A memory-mapped file is shorter than its mapping: check for one that was "
    "truncated, half copied or rewritten while open.",
    KILLED: "Fix: Something outside killed it, most often the system for want of memory. "
    "Set the `memory` or `worker_memory` setting to learn what grows.",
}
_NATIVE_FIX = "Fix: Native code failed. Try that record alone with the library in the last frame."
_EXIT_FIX = (
    "Fix: Something ended the process with os._exit() or C's exit(). Raise an error instead."
)


@on_trace(62, "worker-crash", tried_alone=("worker-crash",))
def crash(trace: Trace) -> Finding | None:
    state = faults.first_met(trace)
    if not isinstance(state, ProcessState):
        return None
    unread = faults.in_phase(trace, Phase.RECEIVE)
    if unread and unread.place.worker == state.worker >= 0:
        # The worker left because it could not rebuild a request, and that is the cause.
        return None
    fix = _fix_for(state.code)
    found = text.finding(
        "worker-crash",
        trace,
        f"{text.process(state.worker)} died with {exit_status(state.code)} "
        f"while {text.doing(trace, state)}",
        text.last_stack(state),
        provenance.evidence(state.sample),
        fix,
        indices=list(state.indices),
        worker=text.worker_of(state.worker),
        _request=state.request,
        _place=state.place,
        _status=state.code,
        **provenance.facts(state.sample),
    )
    if fix == _NATIVE_FIX:
        found._record_fix = fix
    return found


def _fix_for(exit_code: int | None) -> str:
    if exit_code is None:
        return _NATIVE_FIX
    if was_chosen(exit_code):
        return _EXIT_FIX
    return _FIXES.get(exit_code, _NATIVE_FIX)
