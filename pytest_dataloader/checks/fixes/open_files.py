"""What to do about a process that is out of descriptors. The fix depends on what holds them."""

from __future__ import annotations

from pytest_dataloader.checks import text
from pytest_dataloader.protocol.faults import Failure

_BY_NAME = (
    "def share_by_name(worker_id):  # Pass it as worker_init_fn, or call it from yours.",
    '    torch.multiprocessing.set_sharing_strategy("file_system")',
)


def for_failure(failure: Failure) -> list[str]:
    kinds = failure.descriptors.kinds if failure.descriptors else {}
    commonest = next(iter(kinds), None)
    if commonest == "files":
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
