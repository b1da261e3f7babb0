"""The one function that runs a cell and diagnoses it."""

from __future__ import annotations

import pickle
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

from pytest_dataloader.checks import endings, errors, loud, silent, text
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.compat import torch_internals
from pytest_dataloader.model.cell import Cell, why_unavailable
from pytest_dataloader.model.codes import COMPARED
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.result import (
    Finding,
    LoaderFailure,
    LoaderRun,
    Memory,
    ProcessMemory,
    Result,
    SharedMemory,
)
from pytest_dataloader.model.settings import Settings
from pytest_dataloader.model.units import count
from pytest_dataloader.objects import sources
from pytest_dataloader.protocol.job import Job, Script
from pytest_dataloader.protocol.plan import Plan, Record
from pytest_dataloader.protocol.progress import Phase
from pytest_dataloader.protocol.samples import Attributes, Generators, Samples
from pytest_dataloader.runner import callbacks
from pytest_dataloader.runner.attempt import attempt
from pytest_dataloader.runner.confirm import confirm
from pytest_dataloader.runner.extra_runs import ExtraRuns
from pytest_dataloader.runner.supervisor import Caller
from pytest_dataloader.system import shm

#: Samples that each worker fingerprints in an epoch. They bound the extra runs.
_RECORD = Record(indexed=64, streamed=1024)
_COMPARED_LOADERS = 4
_Placed = TypeVar("_Placed", Samples, Generators, Attributes)
_MAY_NEED_WORKERS = (
    "dataset-error",
    "collate-error",
    "sampler-error",
    "traceback-lost",
    "worker-crash",
    "hang",
    "open-files-exhausted",
    "missing-samples",
)


@dataclass(frozen=True)
class Examined:
    job: Job
    trace: Trace
    result: Result


def backend_for(settings: Settings) -> str:
    backend, _ = shm.choose(settings.shm_backend)
    if backend == "emulated" and not torch_internals.can_watch_sharing():
        if settings.shm_backend == backend:
            raise UsageError("shm_backend=emulated cannot work with this release of torch")
        return "estimated"
    return backend


def measure(job: Job, plan: Plan, caller: Caller) -> Trace:
    """A run that is meant to end well. Raises `LoaderFailure` if it does not."""
    __tracebackhide__ = True
    trace, found = attempt(job, plan, caller)
    if found:
        result = _result(trace, [], [], trace.seconds)
        raise LoaderFailure(replace(result, findings=[found]))
    return trace


def examine(job: Job, cell: Cell, settings: Settings, caller: Caller) -> Examined:
    __tracebackhide__ = True
    began = time.monotonic()
    sources.check_job(job)
    if why := why_unavailable(cell):
        raise UsageError(why)
    compares = cell.start != "main" and not set(COMPARED) <= set(settings.ignore)
    backend = backend_for(settings)
    record = _RECORD if compares and torch_internals.can_watch_fetches() else None
    trace, found = attempt(
        job, Plan(cell, settings, backend, record=record, measure_memory=True), caller
    )
    for failure in trace.failures:
        if failure.phase == Phase.CALLBACK and not found:
            raise callbacks.rebuilt(failure)
    if not found and isinstance(job.source, Script) and not trace.loaders:
        found = endings.no_loader(trace)
    caveats = [*trace.caveats, *torch_internals.missing(), *_weaknesses(trace)]
    # The referee goes before the extra runs, which may warm a cache.
    ruling = confirm(job, trace, found, caller) if settings.confirm else None
    if found:
        findings = [_looked_into(found, job, trace, caller)]
        if found.code in settings.ignore and not trace.finished:
            caveats.append(f"the run stopped at an ignored {found.code}")
    else:
        findings = list(_silent(job, trace, caller, caveats)) if record else []
    if ruling:
        findings += [ruling.finding] if ruling.finding else []
        caveats += ruling.caveats
    result = _result(trace, findings, caveats, time.monotonic() - began)
    result.referee = ruling.verdict if ruling else None
    return Examined(job, trace, result)


def _looked_into(found: Finding, job: Job, trace: Trace, caller: Caller) -> Finding:
    extra_runs = ExtraRuns(job, trace, caller)
    if found.code in ("worker-crash", "hang") and (narrowed := extra_runs.narrow(trace)):
        found = loud.diagnose(narrowed) or found
    if trace.loaders and not trace.loader.workers:
        found.without_workers = True
    elif found.without_workers is None and trace.loaders and found.code in _MAY_NEED_WORKERS:
        found.without_workers = extra_runs.occurs_without_workers(found)
    elif found.code == "worker-init-error":
        found.without_workers = False
    errors.say_scope(found, trace)
    return found


def _silent(job: Job, trace: Trace, caller: Caller, caveats: list[str]) -> Iterator[Finding]:
    ignore = trace.plan.settings.ignore
    loaders = [info for info in trace.loaders.values() if info.workers]
    if loaders[_COMPARED_LOADERS:]:
        caveats.append(f"only the first {_COMPARED_LOADERS} loaders' samples were compared")
    in_script = isinstance(job.source, Script)
    for info in loaders[:_COMPARED_LOADERS]:
        # What a script does between epochs cannot be replayed.
        one = _part_of(trace, info.number, epochs=1 if in_script else 2)
        for found in silent.diagnose(one, ExtraRuns(job, one, caller), caveats):
            # A later loader's data may depend on the training before it, which is not replayed.
            if in_script and info.number and found.code == "data-mismatch":
                continue
            errors.say_scope(found, one)
            yield found
            if found.code not in ignore:
                return


def _part_of(trace: Trace, loader: int, epochs: int) -> Trace:
    def own(events: list[_Placed]) -> list[_Placed]:
        return [
            each for each in events if each.place.loader == loader and each.place.epoch < epochs
        ]

    return replace(
        trace,
        current=loader,
        samples=own(trace.samples),
        generators=own(trace.generators),
        attributes=own(trace.attributes),
    )


def _weaknesses(trace: Trace) -> Iterator[str]:
    plan = trace.plan
    if trace.cut_short:
        yield f"cut short after {count(plan.settings.batches or 0, 'batch', 'batches')}"
    if plan.backend == "estimated" and plan.shm_limit:
        yield "shared memory was estimated from the batches, not limited"
    elif trace.stopped_pacing and plan.paced and trace.finished:
        yield "the workers did not fill their prefetch, so the peak was added up from the batches"
    if trace.cuda_was_simulated or plan.settings.cuda == "simulate":
        yield "CUDA was simulated"
    yield from endings.unnoticed_deaths(trace)
    if trace.finished and trace.loaders and not trace.delivered:
        yield "the loader gave no batch"
    elif plan.cell.start != "main" and trace.loaders:
        if not any(info.workers for info in trace.loaders.values()):
            yield "no loader of the script has workers; the `workers` setting gives them some"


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


def _result(trace: Trace, findings: list[Finding], caveats: list[str], seconds: float) -> Result:
    plan, settings = trace.plan, trace.plan.settings
    points = sorted(point for point in trace.timeline if point[1])
    timeline = [(round(at - points[0][0], 4), used) for at, used in points]
    processes = [
        ProcessMemory(text.worker_of(worker), use.uss, use.pss, use.gained)
        for worker, use in sorted(trace.memory.items())
    ]
    cell = text.cell_of(trace)
    spawn = "warm" if plan.warm else "cold"
    return Result(
        cell=cell,
        batches=trace.delivered,
        seconds=seconds,
        shm=SharedMemory(plan.backend or "", plan.shm_limit, trace.shm_peak, timeline),
        memory=Memory(
            plan.memory_limit, trace.memory_peak.total if trace.memory_peak else None, processes
        ),
        findings=[each for each in findings if each.code not in settings.ignore],
        ignored=[each for each in findings if each.code in settings.ignore],
        caveats=list(dict.fromkeys(caveats)),
        spawn=spawn if cell.start == "spawn" else None,
        loaders=loader_runs(trace),
        trainer="fresh" if plan.fresh else "fork",
        steps=[pickle.loads(data) for data in trace.steps],
        kept=[pickle.loads(data) for data in trace.kept],
        _strict=settings.strict,
    )
