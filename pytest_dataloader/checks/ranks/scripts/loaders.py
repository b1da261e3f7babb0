"""What the checks across a script's ranks ask about the loader that a trace is at."""

from __future__ import annotations

from pytest_dataloader.checks import text
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.protocol.progress import Trained


def name_of(trace: Trace) -> str:
    built_at = trace.loader.built_at
    return f"the loader built at {text.place(built_at)}" if built_at else f"loader {trace.current}"


def training_of(trace: Trace) -> list[Trained]:
    """Its passes in which an optimizer took a step."""
    return [each for each in trace.trained if each.loader == trace.current]


def requests_of(trace: Trace, epoch: int) -> dict[tuple[int, int], tuple[object, ...]]:
    """The indices of each batch that is still known, by its fetch and its worker, in order."""
    own = (b for b in trace.batches if (b.place.loader, b.place.epoch) == (trace.current, epoch))
    ordered = sorted(own, key=lambda batch: batch.place)
    return {(batch.place.fetch, batch.place.worker): batch.indices for batch in ordered}
