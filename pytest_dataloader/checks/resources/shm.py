"""A full /dev/shm, in each of its disguises: an error, a bus error, a lost batch or a hang.

Each of those has a check of its own, so this one comes first of all. The runner judges the trace
a second time once it has repeated the run with room, which tells how much the loader needs.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from pytest_dataloader.checks import faults, text
from pytest_dataloader.checks.registry import Check
from pytest_dataloader.checks.resources.demand import NCCL_NOTE, Demand, describe_field
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.model.units import MIB, PAGE, count, show_size
from pytest_dataloader.protocol.plan import Plan

NO_ROOM = r"unable to allocate shared memory|unable to (write to|resize) file </torch_"
#: The usage is read after the fault, when a few pages may have been freed.
_NEARLY_NOTHING = 4 * PAGE
#: The usual batch is shown beside the largest if that is this many times its size.
_VARIES = 1.1
#: A sample this many times the median is outsized, and so is a storage against its view.
_OUTSIZED = 3
#: The largest few tensors show where the room went.
_MOST_TENSORS = 3


def pytest_dataloader_checks() -> list[Check]:
    return [Check("shm-exhausted", shm_exhausted, is_cause=True, order=10)]


def shm_exhausted(trace: Trace) -> Finding | None:
    if not (message := _system_message(trace)):
        return None
    demand, plan = Demand.of(trace), trace.plan
    # The loader that needs most may be another than the one that met the limit.
    loaders = (trace.with_room or trace).loaders
    trace = replace(trace, loaders=loaders, current=demand.loader.number)
    cause = _find_cause(trace, demand)
    options = _smaller_options(demand, plan.shm_limit)
    found = text.finding(
        "shm-exhausted",
        trace,
        f"/dev/shm {_size_given(plan)}, and {_who_needs(plan)} {_size_needed(plan, demand)}",
        _figures(message, demand),
        cause.explanation,
        fixes=[cause.fix, *options, _more_room(trace, demand)],
        notes=[demand.pin_note, *_notes(plan)],
        _offers_choices=True,
        _proposals=options,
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
        held = f", and {demand.held} that the loop holds" if demand.held else ""
        rows += [
            f"one batch        {size} ({count(demand.largest.samples, 'sample')})",
            f"in flight        {demand.in_flight} batches: workers x prefetch{held}",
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


# Why /dev/shm is full, where the cause is other than sheer size.


@dataclass(frozen=True)
class Cause:
    """Its fields are empty where nothing but the batches' size is to blame."""

    explanation: str | None = None
    fix: str | None = None
    indices: list[object] = field(default_factory=list)
    culprits: list[str] = field(default_factory=list)


def _find_cause(trace: Trace, demand: Demand) -> Cause:
    return (
        _dataset_tensors(trace, demand)
        or _view_of_a_large_storage(demand)
        or _outsized_sample(trace, demand)
        or Cause()
    )


def _dataset_tensors(trace: Trace, demand: Demand) -> Cause | None:
    held = next((full.tensors for full in trace.shm_full if full.tensors), trace.dataset_tensors)
    take_over_half = 2 * demand.base > (trace.plan.shm_limit or 0)
    if not (held and take_over_half):
        return None
    largest = sorted(held, key=lambda tensor: -tensor.storage_bytes)[:_MOST_TENSORS]
    named = ", ".join(f"{each.path} ({show_size(each.storage_bytes)})" for each in largest)
    return Cause(
        f"The dataset's own tensors take the room: {named}. Spawn moves them to /dev/shm.",
        f"keep {largest[0].path} as a NumPy array or a memory-mapped file",
        culprits=[each.path for each in largest],
    )


def _view_of_a_large_storage(demand: Demand) -> Cause | None:
    batch, view = demand.largest, demand.largest_field
    if not (batch and view):
        return None
    mean = sum(tensor.bytes for tensor in batch.tensors) / len(batch.tensors)
    if view.storage_bytes <= _OUTSIZED * max(mean, view.bytes, PAGE):
        return None
    return Cause(
        f"{view.path} is a view of {show_size(view.bytes)}, and it is sent with its "
        f"whole storage of {show_size(view.storage_bytes)}.",
        "return view.clone() from the dataset",
        culprits=[view.path],
    )


def _outsized_sample(trace: Trace, demand: Demand) -> Cause | None:
    if not (batch := demand.largest):
        return None
    if batch.samples == 1 and demand.most > _OUTSIZED * demand.typical:
        # A sample that is alone in its batch can only be compared with the other batches.
        position, size, median = 0, demand.most, demand.typical
    elif batch.largest:
        position, size, median = batch.largest
    else:
        return None
    if size <= _OUTSIZED * median or position >= len(batch.indices):
        return None
    index = batch.indices[position]
    return Cause(
        f"{text.subject(trace, [index])} is outsized: {show_size(size)}, where the median "
        f"sample has {show_size(median)}.",
        "truncate that sample, or leave it out",
        indices=[index],
    )


def _smaller_options(demand: Demand, limit: int | None) -> dict[str, dict[str, int]]:
    """Each with the arguments of `DataLoader` that it stands for."""
    if not (limit and demand.largest):
        return {}
    lines = {}
    if options := demand.fitting_options(limit):
        workers, prefetch = options
        line = f"use num_workers={workers}, prefetch_factor={prefetch}"
        lines[line] = {"num_workers": workers, "prefetch_factor": prefetch}
    if batch_size := demand.fitting_batch_size(limit, demand.loader.prefetched):
        lines[f"use batch_size={batch_size}"] = {"batch_size": batch_size}
    if not options:
        where = " in every loader" if demand.elsewhere else ""
        line = f"use num_workers=0{where}, without prefetch_factor and persistent_workers"
        lines[line] = {"num_workers": 0}
    return lines


def _more_room(trace: Trace, demand: Demand) -> str:
    size = demand.recommended(trace.plan.settings.ranks) // MIB
    amount = f"{size} MiB"
    if not (trace.with_room or trace).finished:
        amount += ", or more for what this run did not reach"
    return (
        f"give it {amount}: docker run --shm-size={size}m, or in Kubernetes a memory\n"
        f"emptyDir on /dev/shm with sizeLimit: {size}Mi"
    )
