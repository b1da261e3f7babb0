"""An experiment in the trainer: asks a loader for its length, and counts its sampler's requests.

No sample is read and no worker starts. Both run the user's code, which the plain loop would not
run just then, so neither is ever done in the cell's own run.
"""

from __future__ import annotations

import time
from typing import Any

from pytest_dataloader.child.taps.reporter import current_reporter
from pytest_dataloader.protocol.progress import Counted, Phase

#: A sampler may be endless, so one that outlasts either of these is left uncounted.
_SECONDS = 2.0
_MOST_REQUESTS = 200_000


def report(outer: Any, inner: Any) -> None:
    reporter = current_reporter()
    experiment = reporter.plan.experiment
    reporter.slot.enter(Phase.SAMPLER)
    length = _length_of(outer) if experiment.ask_length else None
    requests = _requests_of(inner) if experiment.count_requests else None
    reporter.emit(Counted(length, requests))
    reporter.slot.enter(Phase.CALLBACK)


def _length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except Exception:
        # Raising is how a loader says that it has no length.
        return None


def _requests_of(loader: Any) -> int | None:
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    deadline = time.monotonic() + _SECONDS
    requests = 0
    for _ in sampler:
        requests += 1
        if requests > _MOST_REQUESTS or time.monotonic() > deadline:
            return None
    return requests
