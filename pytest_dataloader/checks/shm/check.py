"""A full /dev/shm, in each of its disguises: an error, a bus error, a lost batch or a hang.

Each of those has a check of its own, so this one comes first of all. The runner judges the trace
a second time once it has repeated the run with room, which tells how much the loader needs.
"""

from __future__ import annotations

from dataclasses import replace

from pytest_dataloader.checks import faults, text
from pytest_dataloader.checks.demand import NCCL_NOTE, Demand, describe_field
from pytest_dataloader.checks.fixes import shm as fixes
from pytest_dataloader.checks.registry import on_trace
from pytest_dataloader.checks.shm import causes
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.model.units import MIB, PAGE, count, show_size
from pytest_dataloader.protocol.plan import Plan

NO_ROOM = r"unable to allocate shared memory|unable to (write to|resize) file </torch_"
#: The usage is read after the fault, when a few pages may have been freed.
_NEARLY_NOTHING = 4 * PAGE
#: The usual batch is shown beside the largest if that is this many times its size.
_VARIES = 1.1


@on_trace(10, "shm-exhausted")
def shm_exhausted(trace: Trace) -> Finding | None:
    if not (message := _system_message(trace)):
        return None
    demand, plan = Demand.of(trace), trace.plan
    # The loader that needs most may be another than the one that met the limit.
    loaders = (trace.with_room or trace).loaders
    trace = replace(trace, loaders=loaders, current=demand.loader.number)
    cause = causes.find(trace, demand)
    choices = filter(None, [cause.fix, *fixes.choices(trace, demand)])
    found = text.finding(
        "shm-exhausted",
        trace,
        f"/dev/shm {_size_given(plan)}, and {_who_needs(plan)} {_size_needed(plan, demand)}",
        _figures(message, demand),
        cause.explanation,
        "Fix, any one of:",
        text.block(*(f"- {line}" for line in choices)),
        *_notes(plan),
        indices=cause.indices,
        culprits=cause.culprits,
        without_workers=False,
    )
    limit_is_real = plan.backend == "tmpfs" or not plan.shm_limit
    if trace.finished or not limit_is_real:
        found.basis = "predicted"
    if demand.largest:
        found._request = demand.largest.request
    return found


def _system_message(trace: Trace) -> str | None:
    """What the system said, if /dev/shm is what ran out."""
    for failure in faults.with_surfaced(trace):
        no_space = text.says(failure.error, "No space left on device")
        if text.says(failure.error, NO_ROOM) or (no_space and _is_full(trace, failure.shm_used)):
            return text.headline(failure.error)
    bus_errors = trace.bus_errors
    if bus_errors and (trace.shm_full or trace.cured_by_room or _is_full(trace, trace.shm_at_exit)):
        return f"Bus error: {text.process(bus_errors[0].worker)} died with SIGBUS"
    if trace.shm_full:
        return trace.shm_full[0].message
    limit = trace.plan.shm_limit
    if limit and not trace.peak_is_measured and trace.shm_peak > limit:
        return "nothing: the usage was worked out from the batches"
    return None


def _is_full(trace: Trace, used: int | None) -> bool:
    limit = trace.plan.shm_limit
    return bool(limit and used is not None and used > limit - _NEARLY_NOTHING)


def _size_given(plan: Plan) -> str:
    if not plan.shm_limit:
        return "is full"
    has = f"has {show_size(plan.shm_limit)}"
    if plan.settings.ranks > 1:
        has += f" for each of {plan.settings.ranks} ranks"
    return has


def _who_needs(plan: Plan) -> str:
    ranks = plan.settings.world_size
    return f"the loaders of {ranks} ranks need" if ranks > 1 else "this loader needs"


def _size_needed(plan: Plan, demand: Demand) -> str:
    limit = plan.shm_limit or 0
    if demand.largest and limit and demand.peak > limit:
        return f"about {show_size(demand.peak)}"
    return f"at least {show_size(max(demand.peak, limit))}"


def _figures(message: str, demand: Demand) -> str:
    rows = [f"the system said  {message}"]
    if demand.largest:
        size = show_size(demand.most)
        if demand.most > _VARIES * demand.typical:
            size += f" at most, {show_size(demand.typical)} as a rule"
        rows += [
            f"one batch        {size} ({count(demand.largest.samples, 'sample')})",
            f"in flight        {demand.in_flight} batches: workers x prefetch, and "
            f"{demand.held} that the loop holds",
        ]
    if demand.others:
        rows.append(f"ranks            {1 + len(demand.others)}, each with batches of its own")
    if demand.elsewhere and demand.beside > MIB:
        rows.append(f"other loaders    {show_size(demand.beside)} at the same time")
    if field := demand.largest_field:
        rows.append(f"largest field    {describe_field(field)}")
    return text.block(*rows)


def _notes(plan: Plan) -> list[str]:
    notes = []
    if max(plan.settings.ranks, plan.settings.world_size) > 1:
        notes.append(NCCL_NOTE)
    if plan.memory_limit:
        notes.append(
            "It is /dev/shm that ran out, not the memory limit, though it counts toward that."
        )
    return notes
