"""A dataset that cannot travel to a worker. `queues` has the batches that cannot travel back.

Only workers that are new interpreters get the dataset by pickle, so a fork has neither fault.
"""

from __future__ import annotations

from pytest_dataloader.checks import faults, text
from pytest_dataloader.checks.fixes import pickling as fixes
from pytest_dataloader.checks.registry import on_trace
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.protocol.faults import Culprit
from pytest_dataloader.protocol.progress import Phase


@on_trace(51, "unpicklable-state")
def not_rebuilt_in_worker(trace: Trace) -> Finding | None:
    if not (failure := faults.in_phase(trace, Phase.BOOT)):
        return None
    return text.finding(
        "unpicklable-state",
        trace,
        f"the dataset was pickled, but rebuilding it in {text.process(failure.place.worker)} "
        f"raised {failure.error.type}",
        text.traceback(failure.error),
        *fixes.for_failed_rebuild(failure.error),
        worker=text.worker_of(failure.place.worker),
        without_workers=False,
        _error=failure.error,
    )


@on_trace(52, "unpicklable-state", "unpicklable-callable")
def not_sent_to_worker(trace: Trace) -> Finding | None:
    failure = faults.in_phase(trace, Phase.START)
    if not failure or trace.start == "fork":
        return None
    culprits = failure.culprits
    if "builtins.OSError" in failure.error.bases and not culprits:
        # The system refused to start the process, and pickling had no part in that.
        return None
    code = "unpicklable-state"
    if culprits and all(each.is_function for each in culprits):
        code = "unpicklable-callable"
    return text.finding(
        code,
        trace,
        f"{_named(culprits)} cannot be pickled for a worker",
        text.unpicklable(culprits) or text.traceback(failure.error),
        "Workers get the dataset, collate_fn and worker_init_fn by pickle on macOS and Windows, "
        "and on Linux from Python 3.14.",
        *fixes.for_culprits(culprits),
        culprits=[each.path for each in culprits],
        without_workers=False,
        _error=failure.error,
        _reached=trace.surfaced is not None,
    )


def _named(culprits: tuple[Culprit, ...]) -> str:
    if not culprits:
        return "the dataset"
    first, *others = culprits
    if others:
        return f"{first.path} and {len(others)} more"
    return first.path
