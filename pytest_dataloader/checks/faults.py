"""Which of a run's errors count, and which fault the training loop meets first.

The checks on a trace ask here, so that they agree, and so that a race between workers does not
change the verdict.
"""

from __future__ import annotations

from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.origins import is_fetcher
from pytest_dataloader.model.places import ErrorInfo
from pytest_dataloader.protocol.faults import Failure, ProcessState
from pytest_dataloader.protocol.progress import Phase

USERS_CODE = (Phase.INIT, Phase.SAMPLER, Phase.FETCH, Phase.COLLATE)
#: torch raises a worker's error again in the trainer, in these words.
FROM_A_WORKER = r"Caught \w+ in DataLoader worker process"
#: torch tells of a dead worker in these words.
WORKER_DIED = "exited unexpectedly|is killed by signal"


def was_fetching(error: ErrorInfo) -> bool:
    """Whether it came up through torch's fetcher, which calls the dataset and collate_fn."""
    return any(is_fetcher(frame.file) for frame in error.frames)


def counted(trace: Trace) -> list[Failure]:
    """The errors that the taps reported, in the order that the loop meets them."""
    # A callback's error is the test's own, and is raised again there.
    failures = [failure for failure in trace.failures if failure.phase != Phase.CALLBACK]
    if trace.finished and not (trace.reraised or trace.loader.foreign):
        # The workers' errors were in batches that were prefetched and never asked for.
        failures = [failure for failure in failures if failure.place.worker < 0]
    of_this_loader = [failure for failure in failures if failure.place.loader == trace.current]
    return sorted(of_this_loader or failures, key=lambda failure: failure.place)


def with_surfaced(trace: Trace) -> list[Failure]:
    """Those, and then the error that the training loop caught."""
    return [*counted(trace), *filter(None, [trace.surfaced])]


def in_phase(trace: Trace, *phases: Phase) -> Failure | None:
    return next((failure for failure in counted(trace) if failure.phase in phases), None)


def first_met(trace: Trace) -> Failure | ProcessState | None:
    """An error in the user's code, a batch that was not sent, or a dead process.

    Which comes first does not depend on which worker was faster.
    """
    raised = in_phase(trace, *USERS_CODE)
    if not raised and trace.surfaced and trace.surfaced.phase == Phase.SAMPLER:
        raised = trace.surfaced
    if raised and raised.phase == Phase.SAMPLER:
        return raised
    candidates: list[Failure | ProcessState | None] = [raised, in_phase(trace, Phase.SEND)]
    # A worker that cannot unpickle a request leaves, and then that error is the cause.
    left = {each.place.worker for each in counted(trace) if each.phase == Phase.RECEIVE} - {-1}
    candidates += [state for state in trace.crashed if state.worker not in left]
    return min(filter(None, candidates), key=lambda fault: fault.place, default=None)
