"""Runs the referee after a cell, and compares its verdict with the plugin's.

A disagreement is never silent. A fault that only the referee meets becomes a finding, and one that
only the plugin meets stays a finding, with a caveat.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from pytest_dataloader.checks import referee
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.protocol.faults import CudaSimulated
from pytest_dataloader.protocol.job import Job
from pytest_dataloader.protocol.plan import Plan
from pytest_dataloader.protocol.programs import Referee
from pytest_dataloader.protocol.progress import Phase
from pytest_dataloader.runner.attempt import FRESH_START, limited_as, run_fresh, short_stall
from pytest_dataloader.runner.caller import Caller
from pytest_dataloader.runner.launchers.fresh import CannotStart


@dataclass(frozen=True)
class Ruling:
    #: "agrees", "disagrees" or "unable".
    verdict: str
    caveats: list[str] = field(default_factory=list)
    #: What plain torch met, and the plugin did not.
    findings: list[Finding] = field(default_factory=list)


def _unable(why: str) -> Ruling:
    return Ruling("unable", [f"the referee could not confirm this: {why}"])


def confirm(job: Job, trace: Trace, found: Finding | None, caller: Caller) -> Ruling:
    """`found` is what the cell's own run showed, before any comparison of samples."""
    if trace.has(CudaSimulated) or trace.plan.settings.cuda == "simulate":
        return _unable("it would need a real GPU")
    if found and found.basis == "predicted":
        return _unable(f"{found.code} is a prediction, which a plain run here cannot show")
    if found and found._in_hooks:
        return _unable("plain torch does not run sample_id or each_sample")
    if not caller.has_time(FRESH_START):
        return _unable("the test's timeout was near")
    try:
        run = run_fresh(limited_as(job, trace), _plan_for(trace, found), caller.quietly())
    except CannotStart as obstacle:
        return _unable(f"the source cannot go to a new interpreter, since {obstacle}")
    if run.refusal:
        return _unable(run.refusal)
    met = referee.diagnose(run, trace)
    in_script_after_cut = job.script and run.cut_short
    if met and met.code == "source-error" and in_script_after_cut:
        met = None
    if job.script and not trace.loaders and trace.finished:
        found = None  # It is the plugin that has nothing to judge, and the script did not fail.
    expects_failure = found is not None and found.basis == "observed"
    if expects_failure == (met is not None):
        unlimited = trace.plan.shm_limit and not run.plan.shm_limit
        return Ruling("agrees", ["the referee ran with no limit on /dev/shm"] if unlimited else [])
    if met and run.surfaced and run.surfaced.phase == Phase.SOURCE:
        return _unable(f"building the loader a second time raised {met.surfaced_as}")
    if met:
        caveat = f"the referee disagrees: plain torch fails here with {met.surfaced_as}"
        return Ruling("disagrees", [caveat], [met])
    assert found
    found.basis = "compared"
    found.notes.append(
        "The referee, which is plain torch in a new interpreter, ran next and did not fail. The "
        "fault may need a first run, a race or something that the test set up; or the plugin may "
        "have caused it.",
    )
    return Ruling("disagrees", [f"the referee disagrees: plain torch passed after {found.code}"])


def _plan_for(trace: Trace, found: Finding | None) -> Plan:
    plan = trace.plan
    # The referee sees whole batches, where the taps saw each sample. So it waits for as long as
    # the cell's run took, on top of the time that makes a hang.
    never_sent = any(failure.phase in (Phase.SEND, Phase.BOOT) for failure in trace.failures)
    may_hang = bool(found) and (never_sent or bool(trace.stalled_for or trace.shm_full))
    stall = short_stall(trace) if may_hang else plan.settings.stall + trace.working_seconds
    settings = replace(plan.settings, spawn="cold", stall=stall, memory=None, worker_memory=None)
    # Only a mount limits a process that has no taps.
    backend = "tmpfs" if plan.backend == "tmpfs" else None
    return Plan(plan.cell, settings, backend, Referee())
