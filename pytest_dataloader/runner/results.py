"""Turns a cell's trace and findings into the `Result` that the user gets."""

from __future__ import annotations

import pickle
from collections.abc import Iterator

from pytest_dataloader.checks import endings, text
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.compat import torch_internals
from pytest_dataloader.model.result import (
    Finding,
    LoaderRun,
    Memory,
    ProcessMemory,
    Result,
    SharedMemory,
)
from pytest_dataloader.model.units import count
from pytest_dataloader.system import descriptors


def result_of(trace: Trace, findings: list[Finding], caveats: list[str], seconds: float) -> Result:
    settings = trace.plan.settings
    cell = text.cell_of(trace)
    spawn = None
    if cell.start == "spawn":
        spawn = "warm" if trace.plan.warm else "cold"
    return Result(
        cell=cell,
        batches=trace.delivered,
        seconds=seconds,
        shm=_shared_memory(trace),
        memory=_memory(trace),
        findings=[each for each in findings if each.code not in settings.ignore],
        ignored=[each for each in findings if each.code in settings.ignore],
        caveats=list(dict.fromkeys(caveats)),
        spawn=spawn,
        loaders=loader_runs(trace),
        trainer=trace.trainer,
        steps=[pickle.loads(data) for data in trace.steps],
        kept=[pickle.loads(data) for data in trace.kept],
        world_size=settings.world_size,
        _strict=settings.strict,
    )


def _shared_memory(trace: Trace) -> SharedMemory:
    readings = sorted((at, used) for at, used in trace.timeline if used)
    timeline = [(round(at - readings[0][0], 4), used) for at, used in readings]
    return SharedMemory(trace.plan.backend or "", trace.plan.shm_limit, trace.shm_peak, timeline)


def _memory(trace: Trace) -> Memory:
    processes = [
        ProcessMemory(text.worker_of(worker), use.uss, use.pss, use.gained)
        for worker, use in sorted(trace.memory.items())
    ]
    peak = max((each.memory_peak.total for each in trace.group if each.memory_peak), default=None)
    return Memory(trace.plan.memory_limit, peak, processes)


def loader_runs(trace: Trace) -> list[LoaderRun]:
    return [
        LoaderRun(
            name=info.label or info.name,
            built_at=text.place(info.built_at) if info.built_at else None,
            batches=trace.batches_from[number],
            workers=info.workers,
            start=(info.start or trace.plan.cell.start) if info.workers else "main",
        )
        for number, info in sorted(trace.loaders.items())
    ]


def caveats_of(trace: Trace) -> list[str]:
    """What the run's processes said, and what follows from how the run went."""
    said = [caveat for rank in trace.group for caveat in rank.caveats]
    return [*said, *torch_internals.missing(), *_weaknesses(trace)]


def _weaknesses(trace: Trace) -> Iterator[str]:
    plan = trace.plan
    if trace.cut_short:
        yield f"cut short after {count(plan.settings.batches or 0, 'batch', 'batches')}"
    if plan.backend == "estimated" and plan.shm_limit:
        yield "shared memory was estimated from the batches, not limited"
    elif trace.stopped_pacing and plan.paced and trace.finished:
        yield "the workers did not fill their prefetch, so the peak was added up from the batches"
    if plan.settings.open_files and not descriptors.CAN_LIMIT:
        yield "open files were not limited, since Windows has no such limit"
    if trace.cuda_was_simulated or plan.settings.cuda == "simulate":
        yield "CUDA was simulated"
    yield from endings.unnoticed_deaths(trace)
    if not trace.loaders:
        return
    if trace.finished and not trace.delivered:
        yield "the loader gave no batch"
    elif plan.cell.start != "main" and not any(info.workers for info in trace.loaders.values()):
        yield "no loader of the script has workers; the `workers` setting gives them some"
