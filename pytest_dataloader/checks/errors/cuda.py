"""A worker that used CUDA.

The taps report the use even where torch raises nothing, as under spawn or with a simulated GPU.
Where they missed it, torch's own error about a fork tells.
"""

from __future__ import annotations

from pytest_dataloader.checks import text
from pytest_dataloader.checks.registry import Check
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.protocol.faults import CudaSimulated, CudaUse

_FORKED_CUDA = "Cannot re-initialize CUDA in forked|CUDA error: initialization error"
#: A machine with no GPU refuses in these words a call that is not simulated.
_NO_CUDA = (
    "without ATen_cuda library|Found no NVIDIA driver|No CUDA GPUs are available"
    "|CUDA driver version is insufficient"
)
#: Most batches are a list or a dict, and those have no `to`.
_TO_DEVICE = """\
def to_device(batch, device="cuda"):
    if hasattr(batch, "to"):
        return batch.to(device, non_blocking=True)
    if isinstance(batch, dict):
        return {key: to_device(value, device) for key, value in batch.items()}
    if isinstance(batch, (list, tuple)):
        items = [to_device(item, device) for item in batch]
        return batch._make(items) if hasattr(batch, "_make") else type(batch)(items)
    return batch"""
MOVE_IN_THE_LOOP = text.fix(
    "Keep the dataset and collate_fn on the CPU. Pass pin_memory=True, and move each "
    "batch in the training loop with this:",
    text.code(_TO_DEVICE),
)


def pytest_dataloader_checks() -> list[Check]:
    return [Check("cuda-in-worker", used_cuda, is_cause=True, order=40)]


def used_cuda(trace: Trace) -> Finding | None:
    uses = trace.all(CudaUse) or _uses_that_raised(trace)
    if not uses:
        return None
    use = min(uses, key=lambda each: each.place)
    did = f"put {use.field} on the GPU" if use.field else "used CUDA"
    found = text.finding(
        "cuda-in-worker",
        trace,
        f"worker {use.place.worker} {did}",
        _first_use(use),
        _why_it_matters(trace, use),
        fixes=[MOVE_IN_THE_LOOP],
        indices=list(use.indices),
        worker=use.place.worker,
        without_workers=False,
    )
    if use.field:
        found.culprits = [use.field]
    if trace.has(CudaSimulated) or not trace.failures:
        found.basis = "predicted"
    if use.simulated:
        found.surfaced_as = "no error, since CUDA was simulated"
    return found


def _uses_that_raised(trace: Trace) -> list[CudaUse]:
    # Under fork any use is a fault, so a use that found no GPU is one too.
    words = f"{_FORKED_CUDA}|{_NO_CUDA}" if trace.start == "fork" else _FORKED_CUDA
    return [
        CudaUse(each.place, each.error.frames, None, each.indices, simulated=False)
        for each in trace.failures
        if each.place.worker >= 0 and text.says(each.error, words)
    ]


def _first_use(use: CudaUse) -> str | None:
    if frames := text.stack(use.frames):
        return text.block("CUDA was first used here:", *frames)
    return None


def _why_it_matters(trace: Trace, use: CudaUse) -> str:
    if trace.start == "fork":
        why = (
            "A forked worker cannot use CUDA once the training process has: torch raises "
            '"Cannot re-initialize CUDA in forked subprocess".'
        )
    else:
        why = (
            "Each worker then holds a CUDA context of its own, the tensor dies with its worker, "
            "and pin_memory fails on it."
        )
    if use.simulated:
        why += " The GPU was simulated for this run."
    return why
