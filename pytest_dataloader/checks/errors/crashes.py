"""A process that died: before the loop had its batches, or while it shut down.

A full /dev/shm also kills with SIGBUS, and its check comes before this one.
"""

from __future__ import annotations

from collections.abc import Iterator

from pytest_dataloader.checks import faults, provenance, text
from pytest_dataloader.checks.registry import Check
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.model.statuses import BUS_ERROR, KILLED, exit_status, was_chosen
from pytest_dataloader.protocol.faults import DeathRaised, DiedLeaving, ProcessState

_FIXES: dict[int, str] = {
    BUS_ERROR: "/dev/shm had room, so shared memory is not the cause, whatever torch's "
    "message says. A memory-mapped file is shorter than its mapping: check for one that was "
    "truncated, half copied or rewritten while open.",
    KILLED: "Something outside killed it, most often the system for want of memory. "
    "Set the `memory` or `worker_memory` setting to learn what grows.",
}
_EXIT_FIX = "Something ended the process with os._exit() or C's exit(). Raise an error instead."


def pytest_dataloader_checks() -> list[Check]:
    return [
        Check("worker-crash", crash, is_cause=True, order=62, tried_alone=("worker-crash",)),
        Check("worker-crash", died_leaving, is_cause=True, order=75),
    ]


def crash(trace: Trace) -> Finding | None:
    state = faults.first_met(trace)
    if not isinstance(state, ProcessState):
        return None
    fix = _fix_for(state.code)
    return text.finding(
        "worker-crash",
        trace,
        f"{text.process(state.worker)} died with {exit_status(state.code)} "
        f"while {text.doing(trace, state)}",
        text.last_stack(state),
        provenance.evidence(state.sample),
        fixes=[fix],
        indices=list(state.indices),
        worker=text.worker_of(state.worker),
        _request=state.request,
        _place=state.place,
        _status=state.code,
        _needs_cause=not fix,
        **provenance.facts(state.sample),
    )


def _fix_for(exit_code: int | None) -> str | None:
    if exit_code is None:
        return None
    return _EXIT_FIX if was_chosen(exit_code) else _FIXES.get(exit_code)


def _can_be_noticed(trace: Trace, state: ProcessState) -> bool:
    """torch waits for its workers in order, and sees a death only while it waits for another.

    It may also see the first one's, if the signal is quick. Then it ends the others itself.
    Persistent workers are shut down by a finalizer, whose error Python only prints.
    """
    info = trace.loaders.get(state.place.loader, trace.loader)
    return (state.worker > 0 or trace.has(DeathRaised)) and not info.persistent


def died_leaving(trace: Trace) -> Finding | None:
    noticed = bool(trace.surfaced and text.says(trace.surfaced.error, faults.WORKER_DIED))
    leaving = [each.state for each in trace.all(DiedLeaving)]
    dead = [state for state in leaving if noticed or _can_be_noticed(trace, state)]
    if not dead or (trace.surfaced and not noticed):
        return None
    state = dead[0]
    return text.finding(
        "worker-crash",
        trace,
        f"worker {state.worker} died with {exit_status(state.code)} while it shut down",
        text.last_stack(state),
        "Every batch had arrived. torch raises for such a death if it happens to be waiting for "
        "another worker, so training fails at the end of some epochs.",
        fixes=[
            "An exit hook or a finalizer failed. Close what the worker opened, before it leaves."
        ],
        worker=state.worker,
        without_workers=False,
        basis="observed" if noticed else "predicted",
        _status=state.code,
    )


def unnoticed_deaths(trace: Trace) -> Iterator[str]:
    for state in (each.state for each in trace.all(DiedLeaving)):
        if not _can_be_noticed(trace, state):
            status = exit_status(state.code)
            yield f"worker {state.worker} died with {status} as it shut down, unseen by torch"


def no_loader(trace: Trace) -> Finding:
    return text.finding(
        "source-error",
        trace,
        "the script ended without iterating a DataLoader, so nothing was checked",
        fixes=[
            "Give it the arguments that make it train. A process that the script starts is seen "
            "only if it runs the same Python, and keeps PYTHONPATH and the other variables."
        ],
        notes=["A script that resumes from a finished checkpoint has nothing left to train."],
        surfaced_as="no error",
        basis="compared",
    )
