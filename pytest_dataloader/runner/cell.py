"""Runs one cell and diagnoses it. A check comes through `examine`, and a sizing through `measure`.

attempt: the cell's own run, and its cause if it failed
  -> confirm: the referee, if asked for
  -> extra runs: to explain a failure, or to look for a fault that raises nothing
  -> looks: what no setting asked for, such as a second epoch
  -> result
"""

from __future__ import annotations

import time
from dataclasses import dataclass, replace

from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.compat import torch_internals
from pytest_dataloader.model.cell import Cell, why_unavailable
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.result import LoaderFailure, Result
from pytest_dataloader.model.settings import Settings
from pytest_dataloader.objects import sources
from pytest_dataloader.protocol.job import Job
from pytest_dataloader.protocol.plan import Plan
from pytest_dataloader.protocol.progress import Phase
from pytest_dataloader.runner import callbacks, judging, looks, results, share
from pytest_dataloader.runner.attempt import attempt
from pytest_dataloader.runner.caller import Caller
from pytest_dataloader.runner.confirm import confirm
from pytest_dataloader.system import shm


@dataclass(frozen=True)
class Examined:
    """A result, with the run that gave its last finding, or else the cell's own."""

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


def checked(job: Job, settings: Settings) -> Job:
    """Refuses what can be seen to be wrong before any process starts."""
    __tracebackhide__ = True
    sources.check_job(job)
    return replace(job, source=job.script.launched_as(settings)) if job.script else job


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
    with caller.collecting_files() as (collecting, files):
        examined = _examine(job, cell, settings, collecting)
    examined.result.caveats += dict.fromkeys(files)
    return examined


def _examine(job: Job, cell: Cell, settings: Settings, caller: Caller) -> Examined:
    __tracebackhide__ = True
    began = time.monotonic()
    job, caller = checked(job, settings), replace(caller, looks=[])
    if why := why_unavailable(cell):
        raise UsageError(why)
    plan = Plan(cell, settings, backend_for(settings), judging.training(job, cell, settings))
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
        findings = [judging.explained(found, job, trace, caller)]
        if found.code in settings.ignore and not trace.finished:
            caveats.append(f"the run stopped at an ignored {found.code}")
            caveats += share.caveats_of(job, trace, stopped=True)
    else:
        caveats += share.caveats_of(job, trace, stopped=False)
        findings = list(judging.silent_faults(job, trace, caller, caveats))
    shown_by = job, trace
    has_passed = trace.finished and all(each.code in settings.ignore for each in findings)
    if has_passed and not trace.has_twin and not (ruling and ruling.findings):
        for sighting in looks.Looks(job, trace, caller, caveats).sightings():
            findings.append(sighting.found)
            shown_by = sighting.job, sighting.trace
            if settings.confirm:
                # The referee's first ruling was on the run that passed.
                ruling = sighting.confirm(caller) or ruling
    if ruling:
        findings += ruling.findings
        caveats += ruling.caveats
    result = results.result_of(trace, findings, caveats, time.monotonic() - began)
    if ruling:
        result.referee = ruling.verdict
    result.looks = list(dict.fromkeys(caller.looks))
    return Examined(*shown_by, result)
