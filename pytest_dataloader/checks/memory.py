"""A worker that grows, a container that runs out of memory, and a process that can map no more.

The first two are predictions: the plugin measures the run, and ends it at the limit in the
settings. Each finding then blames one object, if one explains enough of the memory.
"""

from __future__ import annotations

from typing import NamedTuple

from pytest_dataloader.checks import faults, text
from pytest_dataloader.checks.fixes import memory as fixes
from pytest_dataloader.checks.registry import on_trace
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.model.units import show_size
from pytest_dataloader.protocol.usage import MemoryTotal, MemoryUse

#: An attribute is blamed only if it explains this share of the memory in question.
_SHARE = 0.25
#: What takes less than one part in this many of the total is not worth a fix.
_SMALL_PART = 10
#: With fewer Python objects than this, their reference counts dirty few pages.
_MANY_OBJECTS = 1000
#: A bounded cache gets this share of the memory that is free for it, since its size is estimated.
_CACHE_SHARE = 0.25
_OUT_OF_MAPPINGS = r"unable to mmap .*Cannot allocate memory"


class _Blame(NamedTuple):
    paragraphs: list[str]
    culprits: list[str]


@on_trace(20, "memory-limit")
def over_limit(trace: Trace) -> Finding | None:
    peak, limit = trace.memory_peak, trace.plan.memory_limit
    if not (trace.over_memory and peak and limit):
        return None
    excess = peak.total - limit
    usual = "Fix: Use fewer workers, less prefetch or smaller batches, or raise the limit."
    blame = (
        _blame_sampler(trace, excess, peak.total)
        or _blame_any_growth(trace, excess, peak.total)
        or _blame_largest(trace, peak.total)
        or _Blame([usual], [])
    )
    allowed = show_size(limit)
    if (ranks := trace.plan.settings.ranks) > 1:
        allowed += f" for each of {ranks} ranks"
    return text.finding(
        "memory-limit",
        trace,
        f"loading takes at least {show_size(peak.total)} of memory, and the limit is {allowed}",
        _parts_of(peak),
        _usage(trace),
        "It is the memory limit that was hit, so a larger /dev/shm does not help.",
        *blame.paragraphs,
        basis="predicted",
        culprits=blame.culprits,
    )


@on_trace(21, "worker-memory")
def worker_grew(trace: Trace) -> Finding | None:
    limit = trace.plan.settings.worker_memory
    uses = [use for use in trace.memory.values() if use.worker >= 0]
    worst = max(uses, key=_gained, default=None)
    if not limit or not worst or _gained(worst) <= limit:
        return None
    unknown = "No attribute of the dataset explains it. Look for a global cache or a native leak."
    blame = _blame_growth(trace, worst, limit) or _Blame([unknown], [])
    return text.finding(
        "worker-memory",
        trace,
        f"worker {worst.worker} gained {show_size(_gained(worst))} of private memory, and may "
        f"gain {show_size(limit)}",
        _usage(trace),
        *blame.paragraphs,
        worker=worst.worker,
        basis="predicted",
        culprits=blame.culprits,
    )


@on_trace(31, "memory-limit")
def out_of_mappings(trace: Trace) -> Finding | None:
    failures = faults.with_surfaced(trace)
    failure = next((each for each in failures if text.says(each.error, _OUT_OF_MAPPINGS)), None)
    if not failure:
        return None
    return text.finding(
        "memory-limit",
        trace,
        f"{text.process(failure.place.worker)} ran out of address space or of memory mappings",
        text.traceback(failure.error),
        "Each tensor from a worker is mapped for as long as it lives. The system limits the bytes "
        "(ulimit -v) and the number of mappings (vm.max_map_count). A larger /dev/shm does not "
        "help.",
        "Fix: Use smaller batches, keep only copies of their tensors (tensor.clone()), or raise "
        "that limit.",
        indices=list(failure.indices),
        worker=text.worker_of(failure.place.worker),
        _error=failure.error,
        _reached=trace.surfaced is not None,
    )


def _gained(use: MemoryUse) -> int:
    return use.gained or 0


def _parts_of(peak: MemoryTotal) -> str:
    parts = {text.process(worker): size for worker, size in sorted(peak.processes.items())}
    parts |= {"shared memory": peak.shared, "pinned (estimated)": peak.pinned}
    return text.block(*(f"{name:<22}{show_size(size)}" for name, size in parts.items() if size))


def _usage(trace: Trace) -> str:
    rows = []
    for worker, use in sorted(trace.memory.items()):
        row = f"{text.process(worker):<22}USS {show_size(use.uss)}, PSS {show_size(use.pss)}"
        if use.gained:
            row += f", gained {show_size(use.gained)}"
        rows.append(row)
    return text.block(*rows)


def _blame_growth(trace: Trace, use: MemoryUse, allowed: int) -> _Blame | None:
    """`allowed` is how much this process may gain."""
    return _blame_cache(trace, use, allowed) or _blame_copy_on_read(trace, use)


def _blame_cache(trace: Trace, use: MemoryUse, allowed: int) -> _Blame | None:
    cache = max(use.holdings, key=lambda holding: holding.grown, default=None)
    if not cache or cache.grown <= _SHARE * _gained(use):
        return None
    samples = sum(each.samples for each in trace.batches if each.place.worker == use.worker)
    cause = (
        f"{cache.path} ({cache.type}) grew by {show_size(cache.grown)}. Each worker fills a "
        "cache of its own."
    )
    fix = fixes.for_cache(cache, samples, int(_CACHE_SHARE * allowed))
    return _Blame([cause, *fix], [cache.path])


def _blame_copy_on_read(trace: Trace, use: MemoryUse) -> _Blame | None:
    if trace.start != "fork" or use.worker < 0:
        return None
    copied = next((each for each in use.holdings if each.objects > _MANY_OBJECTS), None)
    if not copied or copied.bytes <= _SHARE * _gained(use):
        return None
    cause = (
        f"{copied.path} ({copied.type}) holds {show_size(copied.bytes)} in about "
        f"{copied.objects:,} Python objects. Reading one writes its reference count, so each "
        "forked worker copies the pages that it reads."
    )
    return _Blame([cause, *fixes.for_many_objects(copied)], [copied.path])


def _blame_sampler(trace: Trace, excess: int, total: int) -> _Blame | None:
    cost = trace.sampler_cost
    if not cost or not cost.length:
        return None
    explains_excess = cost.bytes >= max(excess, total / _SMALL_PART)
    if not explains_excess and cost.bytes < _SHARE * total:
        return None
    cause = (
        f"The sampler, {cost.name}, takes {show_size(cost.bytes)} for its {cost.length:,} indices: "
        f"{cost.bytes / cost.length:.0f} bytes per index. The training process pays for that, not "
        "each worker. Forked workers only share those pages, which RSS counts in each of them."
    )
    return _Blame([cause, *fixes.for_sampler(cost.name)], ["sampler"])


def _blame_any_growth(trace: Trace, excess: int, total: int) -> _Blame | None:
    for use in sorted(trace.memory.values(), key=_gained, reverse=True):
        # What one worker gains, each of them gains.
        copies = trace.loader.workers if use.worker >= 0 else 1
        allowed = max(0, _gained(use) - excess // copies)
        if _gained(use) * copies > total / _SMALL_PART:
            if blame := _blame_growth(trace, use, allowed):
                return blame
    return None


def _blame_largest(trace: Trace, total: int) -> _Blame | None:
    held = [holding for use in trace.memory.values() for holding in use.holdings]
    largest = max(held, key=lambda holding: holding.bytes, default=None)
    copies = 0 if trace.start == "fork" else trace.loader.workers
    if not largest or largest.bytes * (1 + copies) < total / _SMALL_PART:
        return None
    cause = f"{largest.path} ({largest.type}) holds {show_size(largest.bytes)}"
    # A tensor goes to a worker through shared memory.
    if copies and "Tensor" not in largest.type:
        cause += ", and each worker gets a copy"
    return _Blame([f"{cause}.", *fixes.for_large_object(largest)], [largest.path])
