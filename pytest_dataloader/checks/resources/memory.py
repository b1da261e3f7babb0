"""A worker that grows, a container that runs out of memory, and a process that can map no more.

The first two are predictions: the plugin measures the run, and ends it at the limit in the
settings. Each finding then blames one object, if one explains enough of the memory.
"""

from __future__ import annotations

from typing import NamedTuple

from pytest_dataloader.checks import advice, faults, text
from pytest_dataloader.checks.registry import Check
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.model.units import show_size
from pytest_dataloader.protocol.usage import Holding, MemoryTotal, MemoryUse, SamplerCost

#: An attribute is blamed only if it explains this share of the memory in question.
_SHARE = 0.25
#: What takes less than one part in this many of the total is not worth a fix.
_SMALL_PART = 10
#: With fewer Python objects than this, their reference counts dirty few pages.
_MANY_OBJECTS = 1000
#: A bounded cache gets this share of the memory that is free for it, since its size is estimated.
_CACHE_SHARE = 0.25
_OUT_OF_MAPPINGS = r"unable to mmap .*Cannot allocate memory"
_DICTS = ("dict", "collections.OrderedDict", "collections.defaultdict")
_SEQUENCES = ("list", "tuple", "collections.deque", "numpy.ndarray")
#: `objects.holdings` counts a dict's entry as a pair, a key and a value.
_OBJECTS_PER_ENTRY = 3
#: The tests hold examples/permutation_sampler.py to this text.
_PERMUTATION_SAMPLER = '''\
import torch


class PermutationSampler(torch.utils.data.Sampler):
    """Sends 0, 1, 2, ... through a Feistel network with new keys in each epoch."""

    def __init__(self, length, generator=None):
        self.length, self.generator = length, generator

    def __len__(self):
        return self.length

    def __iter__(self):
        keys = torch.randint(2**31, (6,), generator=self.generator).tolist()
        bits = max(1, ((self.length - 1).bit_length() + 1) // 2)
        size, mask = 4**bits, 2**bits - 1
        for start in range(0, size, 2**14):
            counters = torch.arange(start, min(start + 2**14, size))
            left, right = counters >> bits, counters & mask
            for key in keys:
                mixed = (right ^ key) * 0x9E3779B1
                mixed = ((mixed ^ (mixed >> 15)) & 0x7FFFFFFF) * 0x85EBCA6B
                left, right = right, left ^ ((mixed >> 24) & mask)
            indices = (left << bits) | right
            yield from indices[indices < self.length].tolist()'''
_PACKED_LIST = """\
class PackedList:
    def __init__(self, items):
        packed = [pickle.dumps(item) for item in items]
        self.data = b"".join(packed)
        self.starts = array.array("q", itertools.accumulate(map(len, packed), initial=0))

    def __len__(self):
        return len(self.starts) - 1

    def __getitem__(self, index):
        at = range(len(self))[index]
        if isinstance(index, slice):
            return [self[each] for each in at]
        return pickle.loads(self.data[self.starts[at] : self.starts[at + 1]])"""
_ON_DISK = (
    "Keep the records on disk, in files or in a store such as SQLite or LMDB that each "
    "worker opens, and read one when it is asked for."
)
_FEWEST_IN_FLIGHT = "Use num_workers=1, prefetch_factor=1."


def pytest_dataloader_checks() -> list[Check]:
    return [
        Check("memory-limit", over_limit, is_cause=True, order=20),
        Check("worker-memory", worker_grew, is_cause=True, order=21),
        Check("memory-limit", out_of_mappings, is_cause=True, order=31),
    ]


class _Blame(NamedTuple):
    cause: str | None
    fixes: list[str]
    culprits: list[str]


def over_limit(trace: Trace) -> Finding | None:
    peak, limit = trace.memory_peak, trace.plan.memory_limit
    if not (trace.over_memory and peak and limit):
        return None
    excess = peak.total - limit
    fewer = [_FEWEST_IN_FLIGHT] if trace.loader.prefetched > 1 else []
    blame = (
        _blame_sampler(trace, excess, peak.total)
        or _blame_any_growth(trace, excess, peak.total)
        or _blame_largest(trace, peak.total)
        or _Blame(None, [*fewer, "Raise the limit, or make the batches take less memory."], [])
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
        blame.cause,
        fixes=blame.fixes,
        basis="predicted",
        culprits=blame.culprits,
        _proposals={
            fix: {"num_workers": 1, "prefetch_factor": 1} for fix in fewer if fix in blame.fixes
        },
    )


def worker_grew(trace: Trace) -> Finding | None:
    limit = trace.plan.settings.worker_memory
    uses = [use for use in trace.memory.values() if use.worker >= 0]
    worst = max(uses, key=_gained, default=None)
    if not limit or not worst or _gained(worst) <= limit:
        return None
    unknown = "No attribute of the dataset explains it. Look for a global cache or a native leak."
    blame = _blame_growth(trace, worst, limit) or _Blame(unknown, [], [])
    return text.finding(
        "worker-memory",
        trace,
        f"worker {worst.worker} gained {show_size(_gained(worst))} of private memory, and may "
        f"gain {show_size(limit)}",
        _usage(trace),
        blame.cause,
        fixes=blame.fixes,
        worker=worst.worker,
        basis="predicted",
        culprits=blame.culprits,
    )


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
        fixes=[
            "Use smaller batches, keep only copies of their tensors (tensor.clone()), or raise "
            "that limit."
        ],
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
    fix = _fix_for_cache(cache, samples, int(_CACHE_SHARE * allowed))
    return _Blame(cause, fix, [cache.path])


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
    return _Blame(cause, _fix_for_many_objects(copied), [copied.path])


def _blame_sampler(trace: Trace, excess: int, total: int) -> _Blame | None:
    cost = trace.last(SamplerCost)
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
    return _Blame(cause, _fix_for_sampler(cost.name), ["sampler"])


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
    return _Blame(f"{cause}.", _fix_for_large_object(largest), [largest.path])


def _fix_for_sampler(name: str) -> list[str]:
    if name not in ("RandomSampler", "SeedableRandomSampler"):
        # A plain permutation would lose this sampler's weights, subset or split between ranks.
        return [
            "Use a sampler whose __iter__ draws a few thousand indices at a time and yields "
            "them, so that it never holds a list of them all."
        ]
    return [
        text.fix(
            "Shuffle without a list. In place of shuffle=True, pass "
            "sampler=PermutationSampler(len(dataset)), which gives each index once in each epoch:",
            text.code(_PERMUTATION_SAMPLER),
        ),
    ]


def _fix_for_cache(cache: Holding, samples: int, room: int) -> list[str]:
    """`samples` were read while it grew, and it may take `room` bytes."""
    attribute = advice.last_attribute(cache.path)
    if cache.type not in _DICTS:
        # Emptying a list would shift or remove the positions that the dataset reads.
        is_item = attribute and attribute.subscripts and cache.objects == 1
        path = cache.path.rpartition("[")[0] if is_item else cache.path
        return [f"Store nothing in {path} while loading, or cache on disk."]
    entries = min(samples, cache.objects // _OBJECTS_PER_ENTRY)
    most = max(1, entries * room // cache.bytes)
    name = advice.local_name(cache.path)
    return [
        text.fix(
            "Cache on disk, or bound it. Put this before the look-up:",
            text.code(f"if len({name}) >= {most}:", f"    {name}.clear()"),
        ),
    ]


def _fix_for_many_objects(holding: Holding) -> list[str]:
    if holding.type not in _SEQUENCES:
        return [_ON_DISK]
    name = advice.local_name(holding.path)
    return [
        text.fix(
            "Keep the items in one buffer. Define this at module level:",
            text.code(_PACKED_LIST),
            "Then pack them, once they are all there:",
            text.code(f"{name} = PackedList({name})"),
        ),
    ]


def _fix_for_large_object(holding: Holding) -> list[str]:
    is_buffer = holding.type in ("numpy.ndarray", "torch.Tensor") and holding.objects == 1
    attribute = advice.last_attribute(holding.path)
    if not is_buffer or not attribute:
        return [_ON_DISK]
    mapped = f'np.load("{attribute.name}.npy", mmap_mode="c")'
    if holding.type == "torch.Tensor":
        mapped = f"torch.from_numpy({mapped})"
    how = "Save it once with np.save, and map the file, which all processes then share."
    if advice.is_module_global(attribute):
        return [text.fix(how, text.code(f"{advice.local_name(holding.path)} = {mapped}"))]
    # A mapped array that is pickled arrives as a full copy.
    if attribute.subscripts:
        return [f"{how} Open it in the worker, on first use, with {mapped}."]
    return [
        text.fix(
            f"{how} In the class of {attribute.holder}, replace the assignment with:",
            advice.left_out_of_pickle({attribute.name: mapped}),
        ),
    ]
