"""Runs one cell and diagnoses it. A check comes through `examine`, and a sizing through `measure`.

attempt: the cell's own run, and its cause if it failed
  -> confirm: the referee, if asked for
  -> extra runs: to explain a failure, or to look for a fault that raises nothing
  -> looks: what no setting asked for, such as a second epoch
  -> result
  -> all of it again with cold workers, if warm ones failed
"""

from __future__ import annotations

import time
from collections.abc import Hashable
from dataclasses import dataclass, replace

from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.compat import torch_internals
from pytest_dataloader.model import changes
from pytest_dataloader.model.cell import Cell, why_unavailable
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.result import LoaderFailure, Result
from pytest_dataloader.model.settings import Settings
from pytest_dataloader.objects.loaders import sources
from pytest_dataloader.protocol.job import Job
from pytest_dataloader.protocol.plan import Plan
from pytest_dataloader.protocol.progress import Phase
from pytest_dataloader.runner import callbacks, judging, looks, results, share, skips
from pytest_dataloader.runner.attempt import FRESH_START, attempt, short_stall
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
    if found and found.code != "shm-exhausted" and _is_in_doubt(trace):
        trace, found = attempt(job, _cold(plan), caller)
    if found:
        result = results.result_of(trace, [], [], trace.seconds)
        raise LoaderFailure(replace(result, findings=[found]))
    return trace


def examine(job: Job, cell: Cell, settings: Settings, caller: Caller) -> Examined:
    __tracebackhide__ = True
    with caller.collecting_files() as (collecting, files):
        examined = _examine(job, cell, settings, collecting)
        if _needs_cold_workers(examined, caller):
            examined = _confirmed_cold(examined, job, cell, settings, collecting.quietly())
    if not examined.trace.had_warm_workers:
        caller.faults.update(_faults(examined))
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
            if _is_in_doubt(trace) and caller.has_time(FRESH_START):
                return _examine(job, cell, _cold(plan).settings, caller.quietly())
            raise callbacks.rebuilt(failure)
    if trace.start == "spawn" and cell.start != "spawn":
        # The code chose spawn and got cold workers, so the runs that are compared get them too.
        trace = replace(trace, plan=_cold(trace.plan))
    caveats = results.caveats_of(trace)
    # The referee goes before the extra runs, which may warm a cache.
    ruling = confirm(job, trace, found, caller) if settings.confirm else None
    has_ended_well = trace.finished and not (found or (ruling and ruling.findings))
    if has_ended_well and (why := skips.why_needless(trace)):
        result = results.result_of(trace, [], [], time.monotonic() - began)
        return Examined(job, trace, replace(result, skipped=why))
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


# A warm worker differs from a cold one in ways that cannot all be seen, so it fails no test alone.


def _is_in_doubt(failed: Trace) -> bool:
    return failed.had_warm_workers


def _cold(plan: Plan) -> Plan:
    return replace(plan, settings=replace(plan.settings, spawn="cold"))


def _faults(examined: Examined) -> set[Hashable]:
    """What stays the same when a fault is met again, in another run or another cell."""
    return {
        (each.code, each._error and each._error.type, each._status, each._field)
        for each in (*examined.result.findings, *examined.result.ignored)
    }


def _needs_cold_workers(examined: Examined, caller: Caller) -> bool:
    """Not if an earlier cell has failed alike with no warm workers, or the referee has."""
    result = examined.result
    if not _is_in_doubt(examined.trace):
        return False
    are_loud = all(each.basis == "observed" for each in (*result.findings, *result.ignored))
    return not (_faults(examined) <= caller.faults or (are_loud and result.referee == "agrees"))


@changes.experiment(
    "A failure of warm workers is dropped only if cold ones pass and warm ones fail again.",
    test="test_a_failure_that_only_warm_workers_have_is_dropped",
    blind_spot="A caveat says when the test's timeout left no time for that.",
)
def _confirmed_cold(
    warm: Examined, job: Job, cell: Cell, settings: Settings, caller: Caller
) -> Examined:
    """The warm run's experiments stand, so a fault that is confirmed costs one cold start."""
    began = time.monotonic() - warm.result.seconds
    brief = replace(caller, explains=False, sizes_overflows=False)
    again = replace(settings, confirm=False)
    if warm.trace.stalled_for:
        again = replace(again, stall=short_stall(warm.trace))
    cold = None
    if caller.has_time(FRESH_START):
        cold = _examine(job, cell, replace(again, spawn="cold"), brief)
    if not (cold and caller.has_time()):
        warm.result.caveats.append("the test's timeout left no time to try cold workers too")
        return warm
    settled = warm
    if _faults(cold) == _faults(warm):
        warm.result.spawn = "cold"
        caller.faults.update(_faults(warm))
        # torch hears only of its own children's deaths, so the loop may have seen another error.
        for found, same in zip(warm.result.findings, cold.result.findings, strict=False):
            found.surfaced_as, found.basis = same.surfaced_as, same.basis
    elif _faults(cold) or _faults(_examine(job, cell, again, brief)):
        settled = cold
        if _faults(cold) or settings.confirm:
            settled = _examine(job, cell, replace(settings, spawn="cold"), caller)
        code = [*warm.result.findings, *warm.result.ignored][0].code
        settled.result.why_cold = f"warm workers gave {code}"
    else:
        # The first run may have left a cache behind, so a later pass does not erase it.
        for found in warm.result.findings:
            found.notes.append("It did not occur again with cold workers, nor with warm ones.")
    settled.result.seconds = time.monotonic() - began
    return settled
