"""Runs one cell and diagnoses it. A check comes through `examine`, and a sizing through `measure`.

attempt: the cell's own run, and its cause if it failed
  -> confirm: the referee, if asked for
  -> extra runs: to explain a failure, or to look for a fault that raises nothing
  -> result
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

from pytest_dataloader.checks import hidden, judge, scope
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.compat import torch_internals
from pytest_dataloader.model.cell import Cell, why_unavailable
from pytest_dataloader.model.codes import COMPARED
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.result import Finding, LoaderFailure, Result
from pytest_dataloader.model.settings import Settings
from pytest_dataloader.objects import sources
from pytest_dataloader.protocol.job import Job, Script
from pytest_dataloader.protocol.plan import Plan
from pytest_dataloader.protocol.programs import Record, Train
from pytest_dataloader.protocol.progress import Phase
from pytest_dataloader.runner import callbacks, results, share, torchrun
from pytest_dataloader.runner.attempt import attempt
from pytest_dataloader.runner.caller import Caller
from pytest_dataloader.runner.confirm import confirm
from pytest_dataloader.runner.extra_runs import ExtraRuns
from pytest_dataloader.system import shm

#: Samples that each worker fingerprints in an epoch. They bound the extra runs.
_RECORD = Record(indexed=64, streamed=1024)
#: The ranks' shares are compared over a whole epoch, where it is no longer than this.
_GROUP_RECORD = Record(indexed=1024, streamed=1024)
_COMPARED_LOADERS = 4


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
        result = results.result_of(trace, [], [], trace.seconds)
        raise LoaderFailure(replace(result, findings=[found]))
    return trace


def examine(job: Job, cell: Cell, settings: Settings, caller: Caller) -> Examined:
    __tracebackhide__ = True
    began = time.monotonic()
    sources.check_job(job)
    job = torchrun.launched_as(job, settings)
    if why := why_unavailable(cell):
        raise UsageError(why)
    plan = Plan(cell, settings, backend_for(settings), _training(job, cell, settings))
    trace, found = attempt(job, plan, caller)
    for failure in trace.failures:
        if failure.phase == Phase.CALLBACK and not found:
            raise callbacks.rebuilt(failure)
    caveats = results.caveats_of(trace)
    # The referee goes before the extra runs, which may warm a cache.
    ruling = confirm(job, trace, found, caller) if settings.confirm else None
    if trace.has_twin:
        findings = [found] if found else []
        caveats.append("no samples were compared, since several processes build the same loader")
    elif found:
        findings = [_explained(found, job, trace, caller)]
        if found.code in settings.ignore and not trace.finished:
            caveats.append(f"the run stopped at an ignored {found.code}")
            caveats += share.caveats_of(job, trace, stopped=True)
    else:
        caveats += share.caveats_of(job, trace, stopped=False)
        findings = list(_silent_faults(job, trace, caller, caveats))
        if not findings:
            caveats += _hidden_errors(job, trace, caller)
    if ruling:
        findings += ruling.findings
        caveats += ruling.caveats
    result = results.result_of(trace, findings, caveats, time.monotonic() - began)
    if ruling:
        result.referee = ruling.verdict
    return Examined(job, trace, result)


def _training(job: Job, cell: Cell, settings: Settings) -> Train:
    if not isinstance(job.source, Script):
        return Train(_record_for(cell, settings))
    alone, in_group = (replace(settings, world_size=size) for size in (1, 2))
    return Train(_record_for(cell, alone), _record_for(cell, in_group))


def _record_for(cell: Cell, settings: Settings) -> Record | None:
    """Workers' samples are noted for comparison with those that come with no workers."""
    all_ignored = set(settings.ignore).issuperset(COMPARED)
    if all_ignored or not torch_internals.can_watch_fetches():
        return None
    if settings.world_size > 1:
        return _GROUP_RECORD
    return None if cell.start == "main" else _RECORD


def _explained(found: Finding, job: Job, trace: Trace, caller: Caller) -> Finding:
    """Narrows a fault to one sample, and learns whether it needs workers."""
    extra_runs = ExtraRuns(job, trace, caller)
    if found.code in ("worker-crash", "hang") and (narrowed := extra_runs.narrow(trace)):
        found = judge.cause(narrowed) or found
    if trace.loaders and not trace.loader.workers:
        found.without_workers = True
    elif trace.loaders and found.without_workers is None and judge.is_tried_alone(found):
        found.without_workers = extra_runs.occurs_without_workers(found)
    _add_hidden_error(found, trace, extra_runs)
    scope.say_scope(found, trace)
    return found


def _add_hidden_error(found: Finding, trace: Trace, extra_runs: ExtraRuns) -> None:
    if hidden.may_explain(found, trace):
        hidden.add_to(found, trace, extra_runs.hidden_errors(found))


def _hidden_errors(job: Job, trace: Trace, caller: Caller) -> Iterator[str]:
    """The caveats of a run with no finding."""
    if set(trace.plan.settings.ignore).issuperset(COMPARED):
        return
    numbers = [number for number, info in trace.loaders.items() if info.may_hide_errors]
    for number in numbers[:_COMPARED_LOADERS]:
        part = replace(trace, current=number)
        yield from hidden.caveats(part, ExtraRuns(job, part, caller).hidden_errors(None))


def _silent_faults(job: Job, trace: Trace, caller: Caller, caveats: list[str]) -> Iterator[Finding]:
    """Up to the first finding that is not ignored."""
    in_script = isinstance(job.source, Script)
    # What a script does between epochs cannot be replayed.
    epochs = 1 if in_script else 2
    parts = [trace.part_of(number, epochs) for number in trace.loaders]
    parts = [part for part in parts if judge.comparing_checks_for(part)]
    if len(parts) > _COMPARED_LOADERS:
        caveats.append(f"only the first {_COMPARED_LOADERS} loaders' samples were compared")
    for part in parts[:_COMPARED_LOADERS]:
        extra_runs = ExtraRuns(job, part, caller)
        for found in judge.silent_faults(part, extra_runs, caveats):
            # A later loader's data may depend on the training before it, which is not replayed.
            if in_script and part.current and found.code == "data-mismatch":
                continue
            _add_hidden_error(found, part, extra_runs)
            scope.say_scope(found, part)
            yield found
            if found.code not in trace.plan.settings.ignore:
                return
