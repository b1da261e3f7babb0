"""Processes that died, got stuck or used CUDA."""

from __future__ import annotations

import signal

from pytest_dataloader.checks import faults, text
from pytest_dataloader.checks.registry import on_trace
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.protocol.faults import CudaUse, ProcessState
from pytest_dataloader.protocol.progress import Phase

_DOING = {
    Phase.BOOT: "starting up",
    Phase.SOURCE: "building the loader",
    Phase.START: "starting a worker",
    Phase.INIT: "running worker_init_fn",
    Phase.SAMPLER: "running the sampler",
    Phase.CALLBACK: "running the training step",
    Phase.LOOP: "waiting for a batch",
}
_SIGNAL_CURES = {
    signal.SIGBUS: "/dev/shm had room, so shared memory is not the cause, whatever torch's message "
    "says. A memory-mapped file is shorter than its mapping: check for one that was truncated, "
    "half copied or rewritten while open.",
    signal.SIGKILL: "Something outside killed it, most often the system for want of memory. Set "
    "the `memory` or `worker_memory` setting to learn what grows.",
}
_NATIVE_CURE = "Native code failed. Try that record alone with the library in the last frame."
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
_FORKED_CUDA = "Cannot re-initialize CUDA in forked|CUDA error: initialization error"


def _doing(trace: Trace, state: ProcessState) -> str:
    if state.phase == Phase.FETCH:
        return f"reading {text.subject(trace, state.indices)}"
    if state.phase == Phase.COLLATE:
        return f"collating {text.listed(state.indices)}"
    return _DOING.get(state.phase, "between batches")


@on_trace(62, "worker-crash", tried_alone=("worker-crash",))
def crash(trace: Trace) -> Finding | None:
    state = faults.first_met(trace)
    if not isinstance(state, ProcessState):
        return None
    cure = _NATIVE_CURE
    if (state.code or 0) >= 0 and state.code is not None:
        cure = "Something ended the process with os._exit() or C's exit(). Raise an error instead."
    elif state.code:
        cure = _SIGNAL_CURES.get(-state.code, cure)  # type: ignore[call-overload]
    return text.finding(
        "worker-crash",
        trace,
        f"{text.process(state.worker)} died with {text.exit_status(state.code)} "
        f"while {_doing(trace, state)}",
        text.block(*text.stack(state.frames)) or "It left no Python stack.",
        f"Fix: {cure}",
        indices=list(state.indices),
        worker=text.worker_of(state.worker),
        _request=state.request,
        _place=state.place,
        _status=state.code,
        _record_fix=f"Fix: {cure}" if cure == _NATIVE_CURE else None,
    )


@on_trace(70, "hang", tried_alone=("hang",))
def hang(trace: Trace) -> Finding | None:
    if not (trace.stuck or trace.stalled_for):
        return None
    stuck = sorted(trace.stuck, key=lambda state: (state.worker < 0, state.place))
    first = stuck[0] if stuck else ProcessState(-1, Phase.LOOP)
    waited = f"{trace.stalled_for:.1f} s" if trace.stalled_for else "the loader's timeout"
    stacks = [
        text.block(
            f"{text.process(state.worker)}, {_doing(trace, state)}:",
            text.block(*text.stack(state.frames) or ["(no Python stack)"]),
        )
        for state in stuck[:8]
    ]
    return text.finding(
        "hang",
        trace,
        f"no progress for {waited}: {text.process(first.worker)} is stuck {_doing(trace, first)}",
        *stacks,
        "Fix: Find what the last frame waits for. A timeout on that wait turns the hang into an "
        "error that can be handled. If it is only slow, raise the `stall` setting.",
        indices=list(first.indices),
        worker=text.worker_of(first.worker),
        _request=first.request,
        _place=first.place,
    )


@on_trace(40, "cuda-in-worker")
def cuda(trace: Trace) -> Finding | None:
    uses = trace.cuda or [
        CudaUse(each.place, each.error.frames, None, each.indices, simulated=False)
        for each in trace.failures
        if each.place.worker >= 0 and text.says(each.error, _FORKED_CUDA)
    ]
    if not uses:
        return None
    use = min(uses, key=lambda each: each.place)
    what = f"put {use.field} on the GPU" if use.field else "used CUDA"
    why = (
        "A forked worker cannot use CUDA once the training process has: torch raises "
        '"Cannot re-initialize CUDA in forked subprocess".'
        if trace.start == "fork"
        else "Each worker then holds a CUDA context of its own, the tensor dies with its worker, "
        "and pin_memory fails on it."
    )
    frames = text.stack(use.frames)
    return text.finding(
        "cuda-in-worker",
        trace,
        f"worker {use.place.worker} {what}",
        text.block("CUDA was first used here:", *frames) if frames else None,
        why + (" The GPU was simulated for this run." if use.simulated else ""),
        "Fix: Keep the dataset and collate_fn on the CPU. Pass pin_memory=True, and move each "
        "batch in the training loop with this:",
        text.code(_TO_DEVICE),
        indices=list(use.indices),
        worker=use.place.worker,
        culprits=[use.field] if use.field else [],
        basis="observed" if trace.failures and not trace.cuda_was_simulated else "predicted",
        surfaced_as="no error, since CUDA was simulated" if use.simulated else None,
        without_workers=False,
    )
