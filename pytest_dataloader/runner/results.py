"""Turns a cell's trace and findings into the `Result` that the user gets."""

from __future__ import annotations

import os
import pickle
from collections.abc import Iterator

from pytest_dataloader.checks import text
from pytest_dataloader.checks.errors import crashes
from pytest_dataloader.checks.trace import RECENT_BATCHES, Trace
from pytest_dataloader.compat import torch_internals
from pytest_dataloader.model.places import Frame
from pytest_dataloader.model.result import (
    Finding,
    LoaderRun,
    Memory,
    ProcessMemory,
    Result,
    SharedMemory,
)
from pytest_dataloader.model.units import count
from pytest_dataloader.protocol.faults import CudaSimulated
from pytest_dataloader.protocol.progress import KeptBatch, LoaderInfo, StepValue, StoppedPacing
from pytest_dataloader.protocol.scripts import Dropped, Stop, Unreached, WriteDenied
from pytest_dataloader.protocol.warm_requests import Spawned
from pytest_dataloader.system import descriptors


def result_of(trace: Trace, findings: list[Finding], caveats: list[str], seconds: float) -> Result:
    settings = trace.plan.settings
    cell = text.cell_of(trace)
    spawn = None
    if cell.start == "spawn":
        spawn = "warm" if trace.had_warm_workers else "cold"
    reasons = (each.why_cold for rank in trace.group for each in rank.all(Spawned))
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
        why_cold=next(filter(None, reasons), None),
        loaders=loader_runs(trace),
        trainer=trace.trainer,
        steps=[pickle.loads(each.pickled) for each in trace.all(StepValue)],
        kept=[pickle.loads(each.pickled) for each in trace.all(KeptBatch)],
        world_size=settings.world_size,
        stopped=where_stopped(trace),
        dropped=dropped_files(trace),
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
            built_at=text.built_at(trace, info),
            batches=trace.batches_from[number],
            workers=info.any_workers,
            start=info.start or (trace.plan.cell.start if info.workers else "main"),
        )
        for number, info in sorted(trace.loaders.items())
    ]


def dropped_files(trace: Trace) -> list[str]:
    """Those in the working folder come first, by their relative paths."""
    dropped = trace.last(Dropped) or Dropped([])
    paths = [path.removeprefix(os.path.join(os.getcwd(), "")) for path in dropped.paths]
    return sorted(paths, key=lambda path: (os.path.isabs(path), path))


def where_stopped(trace: Trace) -> str | None:
    stop, unreached = _first_stop(trace)
    if not stop:
        return None
    place = f" at {_line(stop.place)}" if stop.place else ""
    sentence = f"the script was stopped{place}, where it would {stop.deed}"
    if unbuilt := unreached.unbuilt:
        sentence += f"; it never built the loader at {' or '.join(map(_line, unbuilt))}"
    return sentence


def unread_loaders(trace: Trace) -> Iterator[str]:
    """A caveat for each loader that a script had built and not begun to read when we stopped it."""
    stop, unreached = _first_stop(trace)
    if stop:
        for frame in unreached.unread:
            yield (
                f"the loader built at {_line(frame) if frame else 'a library'} was not reached: "
                f"the script was stopped where it would {stop.deed}"
            )


def _first_stop(trace: Trace) -> tuple[Stop | None, Unreached]:
    rank = next((rank for rank in trace.group if rank.has(Stop)), trace)
    return rank.last(Stop), rank.last(Unreached) or Unreached()


def _line(frame: Frame) -> str:
    return f"{os.path.basename(frame.file)}:{frame.line}"


def caveats_of(trace: Trace) -> list[str]:
    """What the run's processes said, and what follows from how the run went."""
    said = [caveat for rank in trace.group for caveat in rank.caveats]
    return [*said, *unread_loaders(trace), *torch_internals.missing(), *_weaknesses(trace)]


def _idle_workers(trace: Trace) -> Iterator[str]:
    for number, info in trace.loaders.items():
        own = [batch for batch in trace.batches if batch.place.loader == number and batch.indices]
        is_whole = any(done.loader == number and done.is_whole for done in trace.passes)
        # The workers must be the user's choice, and there must be batches enough for all.
        are_chosen = info.own_workers or trace.plan.settings.workers
        is_known = trace.delivered < RECENT_BATCHES and len(own) >= info.workers
        idle = info.workers - len({batch.place.worker for batch in own})
        if info.stream and is_whole and are_chosen and is_known and idle > 0:
            yield f"{idle} of the {info.workers} workers gave nothing, as with too few shards"


def _may_have_workers(info: LoaderInfo) -> bool:
    return bool(info.workers or info.foreign)


def _weaknesses(trace: Trace) -> Iterator[str]:
    plan = trace.plan
    if any(each.cut_short for each in trace.passes) or (
        trace.cut_short and not trace.has(WriteDenied)
    ):
        yield f"cut short after {count(plan.settings.batches or 0, 'batch', 'batches')}"
    if plan.backend == "estimated" and plan.shm_limit:
        yield "shared memory was estimated from the batches, not limited"
    elif trace.has(StoppedPacing) and plan.paced and trace.finished:
        yield "the workers did not fill their prefetch, so the peak is estimated from batch sizes"
    if plan.settings.open_files and not descriptors.CAN_LIMIT:
        yield "open files were not limited, since Windows has no such limit"
    if trace.has(CudaSimulated) or plan.settings.cuda == "simulate":
        yield "CUDA was simulated"
    yield from crashes.unnoticed_deaths(trace)
    if not trace.loaders:
        return
    yield from _idle_workers(trace)
    if trace.finished and not trace.delivered:
        yield "the loader gave no batch"
    elif plan.cell.start != "main" and not any(map(_may_have_workers, trace.loaders.values())):
        yield "no loader of the script has workers; the `workers` setting gives them some"
