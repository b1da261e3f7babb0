"""A process that ran out of descriptors, whichever call met the limit.

The limit shows as an error of the dataset, a queue or a worker's start, so this check comes before
the checks for those.
"""

from __future__ import annotations

from pytest_dataloader.checks import faults, text
from pytest_dataloader.checks.registry import Check
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.model.units import count
from pytest_dataloader.protocol.faults import Descriptors, Failure

_SYSTEMS_WORDS = "Too many open files"
#: torch gives no errno when `dup` fails, and `dup` of an open file fails for no other reason.
_OUT_OF_FILES = (
    f"{_SYSTEMS_WORDS}|received 0 items of ancdata"
    "|could not duplicate a shared memory file descriptor"
)
#: The file_system strategy's helper fails in these words, whatever it lacked.
_HELPER_FAILED = "torch_shm_manager|Shared memory manager"
#: A failed call has closed what it opened: at most a pipe or two.
_JUST_CLOSED = 4
_BY_NAME = text.fix(
    "Have the workers share by name. Spawned ones do not inherit that choice, so make it in each:",
    text.code(
        "def share_by_name(worker_id):  # Pass it as worker_init_fn, or call it from yours.",
        '    torch.multiprocessing.set_sharing_strategy("file_system")',
    ),
)


def pytest_dataloader_checks() -> list[Check]:
    return [
        Check(
            "open-files-exhausted",
            out_of_files,
            is_cause=True,
            order=30,
            tried_alone=("open-files-exhausted",),
        )
    ]


def out_of_files(trace: Trace) -> Finding | None:
    at_limit = list(filter(_is_out_of_files, faults.with_surfaced(trace)))
    if not at_limit:
        return None
    # Which call meets the limit first is a race, and only some calls pass on what the system said.
    failure = max(at_limit, key=lambda each: (bool(each.descriptors), _has_systems_words(each)))
    reason = None if _has_systems_words(failure) else f'That is the system\'s "{_SYSTEMS_WORDS}".'
    limit, census, culprits = trace.plan.settings.open_files, None, []
    if held := failure.descriptors:
        limit, census = held.limit, _census(held)
        if held.holder:
            culprits.append(held.holder)
    files = count(limit, "open file") if limit else "open files"
    fixes = _fix_for_failure(failure)
    return text.finding(
        "open-files-exhausted",
        trace,
        f"{text.process(failure.place.worker)} reached its limit of {files}",
        text.traceback(failure.error),
        reason,
        census,
        fixes=fixes,
        indices=list(failure.indices),
        worker=text.worker_of(failure.place.worker),
        culprits=culprits,
        _proposals={_BY_NAME: {"sharing_strategy": "file_system"}} if _BY_NAME in fixes else {},
        _error=failure.error,
        _reached=trace.surfaced is not None,
    )


def _has_systems_words(failure: Failure) -> bool:
    return text.says(failure.error, _SYSTEMS_WORDS)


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


def _fix_for_failure(failure: Failure) -> list[str]:
    kinds = failure.descriptors.kinds if failure.descriptors else {}
    commonest = next(iter(kinds), None)
    if commonest == "files":
        return [
            "Close each file after reading it (`with open(...)`), or keep a bounded cache of them."
        ]
    # Those that a batch had taken may have been let go before they were counted.
    sharing = "shared-memory tensors" in kinds or text.says(failure.error, "shared memory|ancdata")
    if not sharing:
        return [
            "Each worker costs the training process several pipes. Close what is left open, "
            "or raise the limit (ulimit -n)."
        ]
    return [
        "Each tensor from a worker takes a descriptor for as long as it lives. Stack a batch's "
        "tensors into a few, and keep only copies (tensor.clone()).",
        _BY_NAME,
    ]
