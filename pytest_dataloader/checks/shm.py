"""A full /dev/shm, in each of its disguises."""

from __future__ import annotations

from dataclasses import replace

from pytest_dataloader.checks import faults, text
from pytest_dataloader.checks.demand import NCCL_NOTE, Demand, describe_field
from pytest_dataloader.checks.registry import on_trace
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.model.units import MIB, PAGE, count, show_size
from pytest_dataloader.protocol.faults import Failure

_NO_ROOM = r"unable to allocate shared memory|unable to (write to|resize) file </torch_"
#: A sample this many times the median is outsized, and so is a storage against its view.
_OUTSIZED = 3


def _is_full(trace: Trace, used: int | None) -> bool:
    limit = trace.plan.shm_limit
    return bool(limit and used is not None and used > limit - 4 * PAGE)


def _system_message(trace: Trace, failures: list[Failure]) -> str | None:
    """What the system said, if /dev/shm is what ran out."""
    for failure in failures:
        no_space = text.says(failure.error, "No space left on device")
        if text.says(failure.error, _NO_ROOM) or (no_space and _is_full(trace, failure.shm_used)):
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


@on_trace(10, "shm-exhausted")
def exhausted(trace: Trace) -> Finding | None:
    if not (message := _system_message(trace, faults.with_surfaced(trace))):
        return None
    demand, plan = Demand.of(trace), trace.plan
    limit, ranks, needed = plan.shm_limit, plan.settings.ranks, demand.peak
    # The loader that needs most may be another than the one that met the limit.
    loaders = (trace.with_room or trace).loaders
    trace = replace(trace, loaders=loaders, current=demand.loader.number)
    has = f"has {show_size(limit)}" if limit else "is full"
    if limit and ranks > 1:
        has += f" for each of {ranks} ranks"
    rows = [f"the system said  {message}"]
    if demand.largest:
        varies = demand.most > 1.1 * demand.typical
        usual = f" at most, {show_size(demand.typical)} as a rule" * varies
        rows += [
            f"one batch        {show_size(demand.most)}{usual}"
            f" ({count(demand.largest.samples, 'sample')})",
            f"in flight        {demand.in_flight} batches: workers x prefetch, and "
            f"{demand.held} that the loop holds",
        ]
    if demand.elsewhere and demand.beside > MIB:
        rows.append(f"other loaders    {show_size(demand.beside)} at the same time")
    if field := demand.largest_field:
        rows.append(f"largest field    {describe_field(field)}")
    cause, cure, indices, culprits = _cause(trace, demand)
    is_real = plan.backend == "tmpfs" or not limit
    sure = "about" if demand.largest and limit and needed > limit else "at least"
    return text.finding(
        "shm-exhausted",
        trace,
        f"/dev/shm {has}, and this loader needs {sure} {show_size(max(needed, limit or 0))}",
        text.block(*rows),
        cause,
        "Fix, any one of:",
        text.block(*(f"- {line}" for line in [*filter(None, [cure]), *_advice(trace, demand)])),
        NCCL_NOTE if ranks > 1 else None,
        "It is /dev/shm that ran out, not the memory limit, though it counts toward that."
        if plan.memory_limit
        else None,
        indices=indices,
        culprits=culprits,
        without_workers=False,
        basis="observed" if is_real and not trace.finished else "predicted",
        _request=demand.largest.request if demand.largest else None,
    )


def _cause(trace: Trace, demand: Demand) -> tuple[str | None, str | None, list[object], list[str]]:
    """A cause other than sheer size, with its cure, its index and its path."""
    held = next((full.tensors for full in trace.shm_full if full.tensors), trace.dataset_tensors)
    if held and 2 * demand.base > (trace.plan.shm_limit or 0):
        largest = sorted(held, key=lambda tensor: -tensor.storage_bytes)[:3]
        named = ", ".join(f"{each.path} ({show_size(each.storage_bytes)})" for each in largest)
        return (
            f"The dataset's own tensors take the room: {named}. Spawn moves them to /dev/shm.",
            f"keep {largest[0].path} as a NumPy array or a memory-mapped file",
            [],
            [each.path for each in largest],
        )
    batch, field = demand.largest, demand.largest_field
    if batch and field:
        seen = sum(tensor.bytes for tensor in batch.tensors)
        if field.storage_bytes > _OUTSIZED * max(seen / len(batch.tensors), field.bytes, PAGE):
            return (
                f"{field.path} is a view of {show_size(field.bytes)}, and it is sent with its "
                f"whole storage of {show_size(field.storage_bytes)}.",
                "return view.clone() from the dataset",
                [],
                [field.path],
            )
    if batch and demand.most > _OUTSIZED * demand.typical and batch.samples == 1:
        outsized = 0, demand.most, demand.typical
    else:
        outsized = batch.largest if batch and batch.largest else (0, 0, 0)
    position, size, median = outsized
    if batch and size > _OUTSIZED * median and position < len(batch.indices):
        index = batch.indices[position]
        return (
            f"{text.subject(trace, [index])} is outsized: {show_size(size)}, where the median "
            f"sample has {show_size(median)}.",
            "truncate that sample, or leave it out",
            [index],
            [],
        )
    return None, None, [], []


def _advice(trace: Trace, demand: Demand) -> list[str]:
    limit = trace.plan.shm_limit
    size = demand.recommended(trace.plan.settings.ranks) // MIB
    lines = []
    if limit and demand.largest:
        if options := demand.fitting_options(limit):
            lines.append("use num_workers={}, prefetch_factor={}".format(*options))
        if batch_size := demand.fitting_batch_size(limit, demand.loader.prefetched):
            lines.append(f"use batch_size={batch_size}")
        if not options:
            everywhere = " in every loader" if demand.elsewhere else ""
            lines.append(
                f"use num_workers=0{everywhere}, without prefetch_factor and persistent_workers"
            )
    seen_whole = (trace.with_room or trace).finished
    more = "" if seen_whole else ", or more for what this run did not reach"
    return [
        *lines,
        f"give it {size} MiB{more}: docker run --shm-size={size}m, or in Kubernetes a memory\n"
        f"  emptyDir on /dev/shm with sizeLimit: {size}Mi",
    ]
