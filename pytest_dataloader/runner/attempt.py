"""A cell's real run, repeated where the plugin's own process could be the cause of its fault."""

from __future__ import annotations

import time
from dataclasses import replace

from ..diagnose import loud, text
from ..engine import cuda, internals, sources
from ..engine.fresh import CannotPickle
from ..engine.supervisor import Host, supervise
from ..model.errors import UsageError
from ..model.events import Phase
from ..model.plan import Job, Plan, Script
from ..model.result import Finding
from ..model.trace import Trace

_FORK_MAY_BE_THE_CAUSE = (
    "This run was forked from the test process, and a fork loses its threads, so that may be the "
    "cause. Pass a function that builds the loader to settle it."
)
#: Time that a new interpreter needs to import torch on a busy machine.
_FRESH_START = 10.0


def attempt(job: Job, plan: Plan, host: Host) -> tuple[Trace, Finding | None]:
    trace = None
    if cuda.is_initialised():
        trace = _fresh(job, plan, host)
    trace = trace or supervise(job, plan, host)
    if cuda.is_initialised() and not trace.plan.fresh:
        trace.caveats.append("the source cannot leave the test process, so CUDA was simulated")
    found, doubt = _diagnose(trace), None
    if found and _fork_is_suspect(job, trace, found):
        in_time = not host.deadline or time.monotonic() + _FRESH_START < host.deadline
        if in_time and (fresh := _fresh(job, plan, replace(host, relay_output=False))):
            trace, found = fresh, _diagnose(fresh)
        elif not sources.is_function(job.source):
            doubt = _FORK_MAY_BE_THE_CAUSE
    if found and found.code == "worker-crash" and _room_cures_bus_error(job, trace, host):
        trace.cured_by_room = True
        found, doubt = _diagnose(trace), None
    limit = plan.settings.open_files
    if found and found.code == "open-files-exhausted" and limit and trace.inherited_files:
        # The descriptors of the test process and the plugin must not tip it over.
        roomier = replace(plan.settings, open_files=limit + trace.inherited_files)
        again = supervise(
            job, replace(trace.plan, settings=roomier), replace(host, relay_output=False)
        )
        if not (second := _diagnose(again)) or second.code != found.code:
            return again, second
    if found:
        text.add(found, doubt)
    return trace, found


def _diagnose(trace: Trace) -> Finding | None:
    if trace.refusal:
        raise UsageError(trace.refusal)
    return loud.diagnose(trace)


def _fork_is_suspect(job: Job, trace: Trace, found: Finding) -> bool:
    if trace.plan.fresh or found.worker is not None:
        return False
    built_there = sources.is_function(job.source) or isinstance(job.source, Script)
    return found.code == "hang" or (found.code == "worker-crash" and not built_there)


def _room_cures_bus_error(job: Job, trace: Trace, host: Host) -> bool:
    """Without the allocation hooks, a worker's death frees its pages before they can be counted."""
    plan = trace.plan
    if internals.can_watch_sharing() or not plan.shm_limit or not trace.bus_errors:
        return False
    unlimited = replace(plan, settings=replace(plan.settings, shm=None))
    return not supervise(job, unlimited, replace(host, relay_output=False)).bus_errors


def _fresh(job: Job, plan: Plan, host: Host) -> Trace | None:
    try:
        trace = supervise(job, replace(plan, fresh=True), host)
    except CannotPickle:
        return None
    never_began = any(
        s.worker < 0 and s.phase == Phase.BOOT for s in [*trace.crashed, *trace.stuck]
    )
    return None if never_began else trace
