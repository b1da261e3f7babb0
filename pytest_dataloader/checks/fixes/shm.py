"""What to do about a full /dev/shm: the options that would fit it, and the size that would do."""

from __future__ import annotations

from pytest_dataloader.checks.demand import Demand
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.units import MIB


def choices(trace: Trace, demand: Demand) -> list[str]:
    """Any one of these is enough."""
    return [*_smaller_options(demand, trace.plan.shm_limit), _more_room(trace, demand)]


def _smaller_options(demand: Demand, limit: int | None) -> list[str]:
    if not (limit and demand.largest):
        return []
    lines = []
    if options := demand.fitting_options(limit):
        workers, prefetch = options
        lines.append(f"use num_workers={workers}, prefetch_factor={prefetch}")
    if batch_size := demand.fitting_batch_size(limit, demand.loader.prefetched):
        lines.append(f"use batch_size={batch_size}")
    if not options:
        where = " in every loader" if demand.elsewhere else ""
        lines.append(f"use num_workers=0{where}, without prefetch_factor and persistent_workers")
    return lines


def _more_room(trace: Trace, demand: Demand) -> str:
    size = demand.recommended(trace.plan.settings.ranks) // MIB
    amount = f"{size} MiB"
    if not (trace.with_room or trace).finished:
        amount += ", or more for what this run did not reach"
    return (
        f"give it {amount}: docker run --shm-size={size}m, or in Kubernetes a memory\n"
        f"  emptyDir on /dev/shm with sizeLimit: {size}Mi"
    )
