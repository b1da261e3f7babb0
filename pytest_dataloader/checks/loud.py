"""Picks the one cause among all that went wrong in a run. The rest are its symptoms."""

from __future__ import annotations

from pytest_dataloader.checks import (
    endings,
    errors,
    memory,
    pickling,
    processes,
    resources,
    shm,
    text,
)
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.codes import MEMORY
from pytest_dataloader.model.result import Finding
from pytest_dataloader.protocol.faults import Failure
from pytest_dataloader.protocol.progress import Phase

_USERS_CODE = (Phase.INIT, Phase.SAMPLER, Phase.FETCH, Phase.COLLATE)


def diagnose(trace: Trace) -> Finding | None:
    """What one run shows by itself, with no other run to compare."""
    failures = sorted(_that_count(trace), key=lambda failure: failure.place)
    with_loop = [*failures, *filter(None, [trace.surfaced])]
    found = (
        shm.exhausted(trace, with_loop)
        or memory.over_limit(trace)
        or memory.worker_grew(trace)
        or resources.out_of_files(trace, with_loop)
        or resources.out_of_mappings(trace, with_loop)
        or processes.cuda(trace)
        or _at_start(trace, failures)
        or _while_loading(trace, failures)
        or errors.short_batch(trace)
    )
    if found:
        found.basis = _basis(found, trace)
    if found and (found._error or found.code not in MEMORY):
        simulated = found.code == "cuda-in-worker" and any(use.simulated for use in trace.cuda)
        found.surfaced_as = (
            "no error, since CUDA was simulated" if simulated else text.surfaced(trace)
        )
    return found


def _basis(found: Finding, trace: Trace) -> str:
    if found.code == "shm-exhausted":
        is_real = trace.plan.backend == "tmpfs" or not trace.plan.shm_limit
        return "observed" if is_real and not trace.finished else "predicted"
    if found.code in MEMORY:
        return "observed" if found._error else "predicted"
    if found.code == "cuda-in-worker":
        raised = trace.failures and not trace.cuda_was_simulated
        return "observed" if raised else "predicted"
    if trace.finished:
        # Plain torch raises nothing. Fewer samples came than were asked for, or a race was won.
        return "predicted" if found.code == "worker-crash" else "compared"
    return "observed"


def _that_count(trace: Trace) -> list[Failure]:
    """An error in a batch that was prefetched and never asked for is not the run's."""
    unasked = trace.finished and not trace.reraised
    failures = [
        failure
        for failure in trace.failures
        if failure.phase != Phase.CALLBACK and not (unasked and failure.place.worker >= 0)
    ]
    return [each for each in failures if each.place.loader == trace.current] or failures


def _at_start(trace: Trace, failures: list[Failure]) -> Finding | None:
    if trace.unguarded:
        return pickling.unguarded(trace, trace.unguarded)
    for failure in failures:
        if failure.phase == Phase.BOOT:
            if text.says(failure.error, "bootstrapping phase"):
                return pickling.unguarded(
                    trace, next(iter(text.own_frames(failure.error.frames)), None)
                )
            return pickling.not_rebuilt_in_worker(trace, failure)
    for failure in failures:
        by_system = "builtins.OSError" in failure.error.bases and not failure.culprits
        if failure.phase == Phase.START and trace.start != "fork" and not by_system:
            return pickling.not_sent_to_worker(trace, failure)
    return None


def _while_loading(trace: Trace, failures: list[Failure]) -> Finding | None:
    """The fault that the loop meets first, which does not depend on which worker was faster."""
    loop = trace.surfaced
    from_sampler = [loop] if loop and loop.phase == Phase.SAMPLER else []
    raised = next((f for f in [*failures, *from_sampler] if f.phase in _USERS_CODE), None)
    unsent = next((f for f in failures if f.phase == Phase.SEND), None)
    dead = min(trace.crashed, key=lambda state: state.place, default=None)
    first = min(filter(None, [raised, unsent, dead]), key=lambda each: each.place, default=None)
    if raised and (first is raised or raised.phase == Phase.SAMPLER):
        return errors.raised(trace, raised)
    if unsent and first is unsent:
        return pickling.message_lost(trace, unsent)
    if dead:
        return processes.crash(trace, dead)
    for failure in failures:
        if failure.phase == Phase.RECEIVE:
            return pickling.message_lost(trace, failure)
    if trace.stuck or trace.stalled_for:
        return processes.hang(trace)
    if found := endings.died_leaving(trace):
        return found
    unexplained = loop or next(iter(failures), None)
    return errors.unexplained(trace, unexplained) if unexplained else None
