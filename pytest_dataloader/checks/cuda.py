"""A worker that used CUDA.

The taps report the use even where torch raises nothing, as under spawn or with a simulated GPU.
Where they missed it, torch's own error about a fork tells.
"""

from __future__ import annotations

from pytest_dataloader.checks import text
from pytest_dataloader.checks.fixes import cuda as fixes
from pytest_dataloader.checks.registry import on_trace
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.protocol.faults import CudaUse

_FORKED_CUDA = "Cannot re-initialize CUDA in forked|CUDA error: initialization error"


@on_trace(40, "cuda-in-worker")
def used_cuda(trace: Trace) -> Finding | None:
    uses = trace.cuda or _uses_that_raised(trace)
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
        *fixes.MOVE_IN_THE_LOOP,
        indices=list(use.indices),
        worker=use.place.worker,
        without_workers=False,
    )
    if use.field:
        found.culprits = [use.field]
    if trace.cuda_was_simulated or not trace.failures:
        found.basis = "predicted"
    if use.simulated:
        found.surfaced_as = "no error, since CUDA was simulated"
    return found


def _uses_that_raised(trace: Trace) -> list[CudaUse]:
    return [
        CudaUse(each.place, each.error.frames, None, each.indices, simulated=False)
        for each in trace.failures
        if each.place.worker >= 0 and text.says(each.error, _FORKED_CUDA)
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
