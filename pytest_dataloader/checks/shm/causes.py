"""Why /dev/shm is full, where the cause is other than sheer size."""

from __future__ import annotations

from dataclasses import dataclass, field

from pytest_dataloader.checks import text
from pytest_dataloader.checks.demand import Demand
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.units import PAGE, show_size

#: A sample this many times the median is outsized, and so is a storage against its view.
_OUTSIZED = 3
#: The largest few tensors show where the room went.
_MOST_TENSORS = 3


@dataclass(frozen=True)
class Cause:
    """Its fields are empty where nothing but the batches' size is to blame."""

    explanation: str | None = None
    fix: str | None = None
    indices: list[object] = field(default_factory=list)
    culprits: list[str] = field(default_factory=list)


def find(trace: Trace, demand: Demand) -> Cause:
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
