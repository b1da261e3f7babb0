"""What fails in a loader's queues: indices on their way to a worker, or a batch on its way back."""

from __future__ import annotations

from pytest_dataloader.checks import faults, text
from pytest_dataloader.checks.registry import on_trace
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.protocol.faults import Failure
from pytest_dataloader.protocol.progress import Phase


@on_trace(61, "unpicklable-batch", "sampler-error")
def not_sent_through_queue(trace: Trace) -> Finding | None:
    first = faults.first_met(trace)
    if isinstance(first, Failure) and first.phase == Phase.SEND:
        return _message_lost(trace, first)
    return None


@on_trace(63, "unpicklable-batch", "sampler-error")
def not_rebuilt_from_queue(trace: Trace) -> Finding | None:
    """A worker's death also fails the receiver, so this comes after the check for a crash."""
    if failure := faults.in_phase(trace, Phase.RECEIVE):
        return _message_lost(trace, failure)
    return None


def _message_lost(trace: Trace, failure: Failure) -> Finding:
    was_sending = failure.phase == Phase.SEND
    why_it_hangs = None
    if was_sending:
        why_it_hangs = "The queue's feeder thread drops this error, and the loader waits for ever."
    return text.finding(
        "unpicklable-batch" if _is_batch(failure) else "sampler-error",
        trace,
        _sentence(trace, failure),
        text.unpicklable(failure.culprits),
        text.traceback(failure.error),
        why_it_hangs,
        _fix(failure),
        indices=list(failure.indices),
        worker=text.worker_of(failure.place.worker),
        culprits=[each.path for each in failure.culprits],
        without_workers=False,
        _error=failure.error,
        _reached=not was_sending and trace.surfaced is not None,
        _request=failure.request,
    )


def _is_batch(failure: Failure) -> bool:
    """Workers send batches and receive indices. The trainer does the opposite."""
    if failure.place.worker >= 0:
        return failure.phase == Phase.SEND
    return failure.phase == Phase.RECEIVE


def _sentence(trace: Trace, failure: Failure) -> str:
    if not _is_batch(failure):
        return "the sampler's indices cannot be sent to a worker"
    if failure.phase == Phase.RECEIVE:
        return "a worker's batch cannot be rebuilt in the training process"
    field = failure.culprits[0].path if failure.culprits else "a field"
    samples = text.subject(trace, failure.indices)
    return f"{field} of {samples} cannot leave worker {failure.place.worker}"


def _fix(failure: Failure) -> str:
    if text.says(failure.error, "non-leaf tensor"):
        return "Fix: Call .detach() on it, or compute it under torch.no_grad()."
    if _is_batch(failure):
        return "Fix: Return tensors, arrays, numbers and strings; convert the field in __getitem__."
    return "Fix: Yield plain values from the sampler, such as lists of numbers."
