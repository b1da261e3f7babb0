"""The trace of a built source that cannot be pickled, on a system that cannot fork.

No trainer can get such a source. If the obstacle is in what torch sends to its workers, then no
worker could get it either, and that is the verdict of a cell with workers. `attempt` asks here.
"""

from __future__ import annotations

from typing import Any

from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.cell import MAIN
from pytest_dataloader.model.places import ErrorInfo
from pytest_dataloader.objects import sources
from pytest_dataloader.objects.pickles import find_culprits
from pytest_dataloader.protocol.faults import Failure
from pytest_dataloader.protocol.job import Job
from pytest_dataloader.protocol.plan import Plan
from pytest_dataloader.protocol.progress import Phase

_FUNCTIONS = ("collate_fn", "worker_init_fn")


def trace_of(job: Job, plan: Plan) -> Trace | None:
    """None if the obstacle lies elsewhere."""
    culprits = find_culprits(_sent_to_workers(job)) if sources.is_built(job.source) else ()
    if not culprits:
        return None
    trace = Trace(plan, trainer="fresh")
    if plan.cell == MAIN:
        trace.caveats.append(
            f"not checked: {culprits[0].path} cannot be sent to a new interpreter; pass a function "
            "that builds the loader"
        )
        return trace
    kind, _, message = culprits[0].message.partition(": ")
    trace.surfaced = Failure(Phase.START, ErrorInfo(kind, message), culprits=culprits)
    trace.failures.append(trace.surfaced)
    return trace


def _sent_to_workers(job: Job) -> dict[str, Any]:
    loaders = list(sources.inner_loaders(job.source).values())
    if loaders:
        return {name: getattr(loaders[0], name) for name in ("dataset", *_FUNCTIONS)}
    return {"dataset": job.source, **{name: job.loader_args.get(name) for name in _FUNCTIONS}}
