"""Runs that gave every batch and are still no pass: a worker died leaving, or nothing was seen.

The runner asks for `unnoticed_deaths`, which are only caveats, and for `no_loader`, since a trace
does not say that its source was a script.
"""

from __future__ import annotations

from collections.abc import Iterator

from pytest_dataloader.checks import faults, text
from pytest_dataloader.checks.registry import on_trace
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.model.statuses import exit_status
from pytest_dataloader.protocol.faults import ProcessState


def _can_be_noticed(trace: Trace, state: ProcessState) -> bool:
    """torch waits for its workers in order, and sees a death only while it waits for another.

    It may also see the first one's, if the signal is quick. Then it ends the others itself.
    Persistent workers are shut down by a finalizer, whose error Python only prints.
    """
    info = trace.loaders.get(state.place.loader, trace.loader)
    return (state.worker > 0 or trace.death_was_raised) and not info.persistent


@on_trace(75, "worker-crash")
def died_leaving(trace: Trace) -> Finding | None:
    noticed = bool(trace.surfaced and text.says(trace.surfaced.error, faults.WORKER_DIED))
    dead = [state for state in trace.died_leaving if noticed or _can_be_noticed(trace, state)]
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
        "Fix: An exit hook or a finalizer failed. Close what the worker opened, before it leaves.",
        worker=state.worker,
        without_workers=False,
        basis="observed" if noticed else "predicted",
        _status=state.code,
    )


def unnoticed_deaths(trace: Trace) -> Iterator[str]:
    for state in trace.died_leaving:
        if not _can_be_noticed(trace, state):
            status = exit_status(state.code)
            yield f"worker {state.worker} died with {status} as it shut down, unseen by torch"


def no_loader(trace: Trace) -> Finding:
    return text.finding(
        "source-error",
        trace,
        "the script ended without iterating a DataLoader, so nothing was checked",
        "Fix: Give it the arguments that make it train. A process that the script starts is seen "
        "only if it runs the same Python, and keeps PYTHONPATH and the other variables.",
        "A script that resumes from a checkpoint may have found one that an earlier cell wrote, "
        "and so had nothing left to train.",
        surfaced_as="no error",
        basis="compared",
    )
