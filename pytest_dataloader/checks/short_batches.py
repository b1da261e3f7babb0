"""A `__getitems__` that returns a sample for each index at times, and fewer at others."""

from __future__ import annotations

from pytest_dataloader.checks import text
from pytest_dataloader.checks.registry import on_trace
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.model.units import count
from pytest_dataloader.protocol.batches import Batch


def _dropped(batch: Batch) -> int:
    return batch.samples - (batch.returned or 0)


@on_trace(90, "missing-samples")
def short_batch(trace: Trace) -> Finding | None:
    counted = [batch for batch in trace.batches if batch.returned is not None]
    short = [batch for batch in counted if _dropped(batch) > 0]
    some_are_whole = any(_dropped(batch) == 0 for batch in counted)
    # A list of columns has one length whatever was asked for.
    is_columns = len({batch.returned for batch in counted}) == 1
    if not short or not some_are_whole or is_columns:
        return None
    first = min(short, key=lambda batch: batch.place)
    lost = sum(map(_dropped, short))
    asked = sum(batch.samples for batch in counted)
    return text.finding(
        "missing-samples",
        trace,
        f"__getitems__ returned {count(first.returned or 0, 'sample')} for the "
        f"{first.samples} indices {text.listed(first.indices)}",
        f"In all, {lost:,} of {asked:,} samples were dropped.",
        "Fix: Return one sample for each index, and leave bad records out beforehand:",
        text.code("dataset = Subset(dataset, [i for i in range(len(dataset)) if is_good(i)])"),
        indices=list(first.indices),
        worker=text.worker_of(first.place.worker),
        without_workers=True,
        _request=first.request,
    )
