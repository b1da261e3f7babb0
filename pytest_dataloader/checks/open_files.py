"""A process that ran out of descriptors, whichever call met the limit.

The limit shows as an error of the dataset, a queue or a worker's start, so this check comes before
the checks for those.
"""

from __future__ import annotations

from pytest_dataloader.checks import faults, text
from pytest_dataloader.checks.fixes import open_files as fixes
from pytest_dataloader.checks.registry import on_trace
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.model.units import count
from pytest_dataloader.protocol.faults import Descriptors, Failure

#: torch gives no errno when `dup` fails, and `dup` of an open file fails for no other reason.
_OUT_OF_FILES = (
    "Too many open files|received 0 items of ancdata"
    "|could not duplicate a shared memory file descriptor"
)
#: The file_system strategy's helper fails in these words, whatever it lacked.
_HELPER_FAILED = "torch_shm_manager|Shared memory manager"
#: A failed call has closed what it opened: at most a pipe or two.
_JUST_CLOSED = 4


@on_trace(30, "open-files-exhausted", tried_alone=("open-files-exhausted",))
def out_of_files(trace: Trace) -> Finding | None:
    at_limit = list(filter(_is_out_of_files, faults.with_surfaced(trace)))
    if not at_limit:
        return None
    failure = next((each for each in at_limit if each.descriptors), at_limit[0])
    limit, census, culprits = trace.plan.settings.open_files, None, []
    if held := failure.descriptors:
        limit, census = held.limit, _census(held)
        if held.holder:
            culprits.append(held.holder)
    files = count(limit, "open file") if limit else "open files"
    return text.finding(
        "open-files-exhausted",
        trace,
        f"{text.process(failure.place.worker)} reached its limit of {files}",
        text.traceback(failure.error),
        census,
        *fixes.for_failure(failure),
        indices=list(failure.indices),
        worker=text.worker_of(failure.place.worker),
        culprits=culprits,
        _error=failure.error,
        _reached=trace.surfaced is not None,
    )


def _is_out_of_files(failure: Failure) -> bool:
    if text.says(failure.error, _OUT_OF_FILES):
        return True
    if not (held := failure.descriptors):
        return False
    spare = held.limit - sum(held.kinds.values())
    if text.says(failure.error, _HELPER_FAILED):
        return spare <= _JUST_CLOSED
    return spare <= 1


def _census(held: Descriptors) -> str:
    kinds = ", ".join(f"{many} {kind}" for kind, many in held.kinds.items())
    census = f"It holds {kinds}."
    if held.example:
        census += f" One of the files is {held.example}."
    if held.holder:
        census += f" {held.holder} keeps them open."
    return census
