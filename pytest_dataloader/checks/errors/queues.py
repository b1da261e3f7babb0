"""What fails in a loader's queues: indices on their way to a worker, or a batch on its way back."""

from __future__ import annotations

from pytest_dataloader.checks import faults, text
from pytest_dataloader.checks.registry import Check
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.protocol.faults import Failure
from pytest_dataloader.protocol.progress import Phase


def pytest_dataloader_checks() -> list[Check]:
    return [
        Check(
            ("unpicklable-batch", "sampler-error"), not_sent_through_queue, is_cause=True, order=61
        ),
        Check(
            ("unpicklable-batch", "sampler-error"), not_rebuilt_from_queue, is_cause=True, order=63
        ),
    ]


def not_sent_through_queue(trace: Trace) -> Finding | None:
    first = faults.first_met(trace)
    if isinstance(first, Failure) and first.phase == Phase.SEND:
        return _message_lost(trace, first)
    return None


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
        fixes=[_fix(trace, failure)],
        indices=list(failure.indices),
        # Which worker is the first to fail on a request is a matter of chance.
        worker=text.worker_of(failure.place.worker) if _is_batch(failure) else None,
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
        if failure.phase == Phase.RECEIVE:
            return "a worker cannot unpickle the sampler's indices"
        return "the sampler's indices cannot be sent to a worker"
    if failure.phase == Phase.RECEIVE:
        return "a worker's batch cannot be rebuilt in the training process"
    field = failure.culprits[0].path if failure.culprits else "a field"
    samples = text.subject(trace, failure.indices)
    if field == "batch":
        return f"{samples} cannot leave worker {failure.place.worker}"
    return f"{field} of {samples} cannot leave worker {failure.place.worker}"


def _fix(trace: Trace, failure: Failure) -> str:
    if text.says(failure.error, "non-leaf tensor"):
        return "Call .detach() on it, or compute it under torch.no_grad()."
    if text.says(failure.error, r"__new__\(\) (missing|takes)"):
        return "Give that class a __getnewargs__ that returns the arguments of its __new__."
    if not _is_batch(failure):
        return "Yield plain values from the sampler, such as lists of numbers."
    maker = _maker(trace, failure)
    if any(each.type.startswith("class ") for each in failure.culprits):
        return (
            f"Pickle sends a class by its name, and {maker} returns an instance of one that is not "
            "found under that name. Define the class once, at module level."
        )
    return f"Return tensors, arrays, numbers and strings; convert the field in {maker}."


def _maker(trace: Trace, failure: Failure) -> str:
    if not trace.loader.custom_collate:
        return "__iter__" if trace.loader.stream else "__getitem__"
    if trace.loader.batched and [each.path for each in failure.culprits] == ["batch"]:
        return "collate_fn"
    return "the dataset or collate_fn"
