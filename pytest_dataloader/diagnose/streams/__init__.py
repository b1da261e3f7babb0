"""Silent faults of iterable datasets, where each worker must find its own share."""

from __future__ import annotations

from collections.abc import Iterator

from ...model.result import Finding
from ...model.trace import Trace
from .. import stale
from ..evidence import Lab
from . import draws, shares
from .runs import Runs


def check(real: Trace, lab: Lab, caveats: list[str]) -> Iterator[Finding | None]:
    runs = Runs(real, lab)
    yield stale.check(real, runs.reference, lab)
    yield shares.repeats_and_gaps(runs)
    yield draws.between_workers(runs)
    yield shares.identical_workers(runs)
    yield draws.between_epochs(runs)
    caveats += runs.caveats
