"""A worker that grows, and a container that runs out of memory."""

from __future__ import annotations

from pytest_dataloader.checks import memory_fixes, text
from pytest_dataloader.checks.registry import on_trace
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.model.units import show_size
from pytest_dataloader.protocol.usage import MemoryUse

#: An attribute is blamed only if it explains this share of the memory in question.
_SHARE = 0.25
_MANY_OBJECTS = 1000
#: A bounded cache gets this share of the memory that is free for it, since its size is estimated.
_CACHE_SHARE = 0.25

_Blame = tuple[list[str], list[str]]  # paragraphs, and culprits


def _usage(trace: Trace) -> list[str]:
    rows = []
    for worker, use in sorted(trace.memory.items()):
        gained = f", gained {show_size(use.gained)}" if use.gained else ""
        rows.append(
            f"{text.process(worker):<22}USS {show_size(use.uss)}, PSS {show_size(use.pss)}{gained}"
        )
    return rows


def _blame_growth(trace: Trace, use: MemoryUse, allowed: int) -> _Blame | None:
    """`allowed` is how much this process may gain."""
    enough = _SHARE * (use.gained or 0)
    grown = max(use.holdings, key=lambda holding: holding.grown, default=None)
    if grown and grown.grown > enough:
        samples = sum(each.samples for each in trace.batches if each.place.worker == use.worker)
        return [
            f"{grown.path} ({grown.type}) grew by {show_size(grown.grown)}. Each worker fills a "
            "cache of its own.",
            *memory_fixes.for_cache(grown, samples, int(_CACHE_SHARE * allowed)),
        ], [grown.path]
    copied = next((each for each in use.holdings if each.objects > _MANY_OBJECTS), None)
    if copied and copied.bytes > enough and trace.start == "fork" and use.worker >= 0:
        return [
            f"{copied.path} ({copied.type}) holds {show_size(copied.bytes)} in about "
            f"{copied.objects:,} Python objects. Reading one writes its reference count, so each "
            "forked worker copies the pages that it reads.",
            *memory_fixes.for_many_objects(copied),
        ], [copied.path]
    return None


@on_trace(21, "worker-memory")
def worker_grew(trace: Trace) -> Finding | None:
    limit = trace.plan.settings.worker_memory
    uses = [use for use in trace.memory.values() if use.worker >= 0]
    worst = max(uses, key=lambda use: use.gained or 0, default=None)
    if not limit or not worst or (worst.gained or 0) <= limit:
        return None
    unknown = "No attribute of the dataset explains it. Look for a global cache or a native leak."
    parts, culprits = _blame_growth(trace, worst, limit) or ([unknown], [])
    return text.finding(
        "worker-memory",
        trace,
        f"worker {worst.worker} gained {show_size(worst.gained or 0)} of private memory, and may "
        f"gain {show_size(limit)}",
        text.block(*_usage(trace)),
        *parts,
        worker=worst.worker,
        basis="predicted",
        culprits=culprits,
    )


def _blame_sampler(trace: Trace, excess: int, total: int) -> _Blame | None:
    cost = trace.sampler_cost
    if not cost or not cost.length or cost.bytes < min(max(excess, total / 10), _SHARE * total):
        return None
    return [
        f"The sampler, {cost.name}, takes {show_size(cost.bytes)} for its {cost.length:,} indices: "
        f"{cost.bytes / cost.length:.0f} bytes per index. The training process pays for that, not "
        "each worker. Forked workers only share those pages, which RSS counts in each of them.",
        *memory_fixes.for_sampler(cost.name),
    ], ["sampler"]


def _blame_holding(trace: Trace, excess: int, total: int) -> _Blame | None:
    for use in sorted(trace.memory.values(), key=lambda use: -(use.gained or 0)):
        copies = trace.loader.workers if use.worker >= 0 else 1
        gained = use.gained or 0
        allowed = max(0, gained - excess // copies)
        if gained * copies > total / 10 and (blame := _blame_growth(trace, use, allowed)):
            return blame
    held = [holding for use in trace.memory.values() for holding in use.holdings]
    largest = max(held, key=lambda holding: holding.bytes, default=None)
    copied = trace.loader.workers and trace.start != "fork"
    if not largest or largest.bytes * (1 + trace.loader.workers * bool(copied)) < total / 10:
        return None
    return [
        f"{largest.path} ({largest.type}) holds {show_size(largest.bytes)}"
        f"{', and each worker gets a copy' if copied and 'Tensor' not in largest.type else ''}.",
        *memory_fixes.for_large_object(largest),
    ], [largest.path]


@on_trace(20, "memory-limit")
def over_limit(trace: Trace) -> Finding | None:
    peak, limit = trace.memory_peak, trace.plan.memory_limit
    if not (trace.over_memory and peak and limit):
        return None
    parts = {text.process(worker): size for worker, size in sorted(peak.processes.items())}
    parts |= {"shared memory": peak.shared, "pinned (estimated)": peak.pinned}
    ranks = trace.plan.settings.ranks
    usual = "Fix: Use fewer workers, less prefetch or smaller batches, or raise the limit."
    excess = peak.total - limit
    blame = _blame_sampler(trace, excess, peak.total) or _blame_holding(trace, excess, peak.total)
    paragraphs, culprits = blame or ([usual], [])
    return text.finding(
        "memory-limit",
        trace,
        f"loading takes at least {show_size(peak.total)} of memory, and the limit is "
        f"{show_size(limit)}{f' for each of {ranks} ranks' if ranks > 1 else ''}",
        text.block(*(f"{name:<22}{show_size(size)}" for name, size in parts.items() if size)),
        text.block(*_usage(trace)),
        "It is the memory limit that was hit, so a larger /dev/shm does not help.",
        *paragraphs,
        basis="predicted",
        culprits=culprits,
    )
