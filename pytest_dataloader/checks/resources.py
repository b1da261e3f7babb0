"""A process that ran out of descriptors or of memory mappings, whichever call met the limit."""

from __future__ import annotations

from pytest_dataloader.checks import faults, text
from pytest_dataloader.checks.registry import on_trace
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.model.units import count
from pytest_dataloader.protocol.faults import Failure

#: torch gives no errno when `dup` fails, and `dup` of an open file fails for no other reason.
_OUT_OF_FILES = (
    "Too many open files|received 0 items of ancdata"
    "|could not duplicate a shared memory file descriptor"
)
#: The file_system strategy's helper fails in these words, whatever it lacked.
_HELPER_FAILED = "torch_shm_manager|Shared memory manager"
_OUT_OF_MAPPINGS = r"unable to mmap .*Cannot allocate memory"
#: A failed call has closed what it opened: at most a pipe or two.
_JUST_CLOSED = 4

_BY_NAME = (
    "def share_by_name(worker_id):  # Pass it as worker_init_fn, or call it from yours.",
    '    torch.multiprocessing.set_sharing_strategy("file_system")',
)


def _is_out_of_files(failure: Failure) -> bool:
    if text.says(failure.error, _OUT_OF_FILES):
        return True
    if not (held := failure.descriptors):
        return False
    spare = held.limit - sum(held.kinds.values())
    return spare <= (_JUST_CLOSED if text.says(failure.error, _HELPER_FAILED) else 1)


def _cure_for_files(trace: Trace, failure: Failure) -> list[str]:
    kinds = failure.descriptors.kinds if failure.descriptors else {}
    most = next(iter(kinds), None)
    if most == "files":
        return [
            "Fix: Close each file after reading it (`with open(...)`), or keep a bounded cache of "
            "them."
        ]
    # Those that a batch had taken may have been let go before they were counted.
    sharing = "shared-memory tensors" in kinds or text.says(failure.error, "shared memory|ancdata")
    if not sharing:
        return [
            "Fix: Each worker costs the training process several pipes. Close what is left open, "
            "use fewer workers, or raise the limit (ulimit -n)."
        ]
    return [
        "Fix: Each tensor from a worker takes a descriptor for as long as it lives. Stack a "
        "batch's tensors into a few, and keep only copies (tensor.clone()). Or have the workers "
        "share by name. Spawned ones do not inherit that choice, so make it in each:",
        text.code(*_BY_NAME),
    ]


@on_trace(30, "open-files-exhausted", tried_alone=("open-files-exhausted",))
def out_of_files(trace: Trace) -> Finding | None:
    at_limit = list(filter(_is_out_of_files, faults.with_surfaced(trace)))
    if not at_limit:
        return None
    failure = next((each for each in at_limit if each.descriptors), at_limit[0])
    held, who = failure.descriptors, text.process(failure.place.worker)
    census = None
    if held:
        kinds = ", ".join(f"{many} {kind}" for kind, many in held.kinds.items())
        census = f"It holds {kinds}."
        census += f" One of the files is {held.example}." if held.example else ""
        census += f" {held.holder} keeps them open." if held.holder else ""
    limit = held.limit if held else trace.plan.settings.open_files
    return text.finding(
        "open-files-exhausted",
        trace,
        f"{who} reached its limit of {count(limit, 'open file') if limit else 'open files'}",
        text.traceback(failure.error),
        census,
        *_cure_for_files(trace, failure),
        indices=list(failure.indices),
        worker=text.worker_of(failure.place.worker),
        culprits=[held.holder] if held and held.holder else [],
        _error=failure.error,
        _reached=trace.surfaced is not None,
    )


@on_trace(31, "memory-limit")
def out_of_mappings(trace: Trace) -> Finding | None:
    failures = faults.with_surfaced(trace)
    failure = next((each for each in failures if text.says(each.error, _OUT_OF_MAPPINGS)), None)
    if not failure:
        return None
    return text.finding(
        "memory-limit",
        trace,
        f"{text.process(failure.place.worker)} ran out of address space or of memory mappings",
        text.traceback(failure.error),
        "Each tensor from a worker is mapped for as long as it lives. The system limits the bytes "
        "(ulimit -v) and the number of mappings (vm.max_map_count). A larger /dev/shm does not "
        "help.",
        "Fix: Use smaller batches, keep only copies of their tensors (tensor.clone()), or raise "
        "that limit.",
        indices=list(failure.indices),
        worker=text.worker_of(failure.place.worker),
        _error=failure.error,
        _reached=trace.surfaced is not None,
    )
