"""Windows' error 1455: the memory and the page file together cannot hold what is asked for.

It shows as an error of a worker's start, of a batch's collation or of its sending, so this check
comes before the checks for those.
"""

from __future__ import annotations

from pytest_dataloader.checks import faults, text
from pytest_dataloader.checks.registry import Check
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.model.statuses import PAGE_FILE_TOO_SMALL, exit_status

#: As Python, torch and Rust's libraries put it. Windows' own sentence is in the user's language.
_ERROR = r"\[WinError 1455\]|error code: <1455>|\(os error 1455\)"
#: The same condition, as the exception that ends a process.
_COMMITMENT_LIMIT = 0xC000012D
_WHY = (
    "Windows reserves room in memory or in the page file for all that a process may write to, "
    "whether it is used or not. Each worker needs that for its own copy of torch's libraries and "
    "of the dataset, and so does each batch in flight."
)
_FEWER_WORKERS = "use fewer workers, in the validation loader too, or a lower prefetch_factor"
_LARGER_FILE = (
    "enlarge the page file, or let Windows manage its size on a disk that has room:\n"
    "System Properties > Advanced > Performance > Advanced > Virtual memory"
)


def pytest_dataloader_checks() -> list[Check]:
    return [Check("page-file-exhausted", page_file_exhausted, is_cause=True, order=15)]


def page_file_exhausted(trace: Trace) -> Finding | None:
    for failure in faults.with_surfaced(trace):
        if text.says(failure.error, _ERROR):
            return _finding(trace, failure.place.worker, text.traceback(failure.error))
    for state in trace.crashed:
        if state.code in (PAGE_FILE_TOO_SMALL, _COMMITMENT_LIMIT):
            ending = f"It ended with {exit_status(state.code)} while {text.doing(trace, state)}."
            return _finding(trace, state.worker, ending)
    return None


def _finding(trace: Trace, worker: int, evidence: str) -> Finding:
    return text.finding(
        "page-file-exhausted",
        trace,
        f"Windows' page file is too small for {text.process(worker)}: error 1455",
        evidence,
        _WHY,
        fixes=[_FEWER_WORKERS if trace.loader.workers else None, _LARGER_FILE],
        worker=text.worker_of(worker),
        _offers_choices=True,
        _no_script="it depends on this machine's page file",
    )
