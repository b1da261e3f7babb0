"""What to do about the object that takes the memory. Each fix fits the object's type."""

from __future__ import annotations

from pytest_dataloader.checks import text
from pytest_dataloader.checks.fixes import handles, paths
from pytest_dataloader.protocol.usage import Holding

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
    "Fix: Keep the records on disk, in files or in a store such as SQLite or LMDB that each "
    "worker opens, and read one when it is asked for."
)


def for_sampler(name: str) -> list[str]:
    if name not in ("RandomSampler", "SeedableRandomSampler"):
        # A plain permutation would lose this sampler's weights, subset or split between ranks.
        return [
            "Fix: Use a sampler whose __iter__ draws a few thousand indices at a time and yields "
            "them, so that it never holds a list of them all."
        ]
    return [
        "Fix: Shuffle without a list. In place of shuffle=True, pass "
        "sampler=PermutationSampler(len(dataset)), which gives each index once in each epoch:",
        text.code(_PERMUTATION_SAMPLER),
    ]


def for_cache(cache: Holding, samples: int, room: int) -> list[str]:
    """`samples` were read while it grew, and it may take `room` bytes."""
    attribute = paths.last_attribute(cache.path)
    if cache.type not in _DICTS:
        # Emptying a list would shift or remove the positions that the dataset reads.
        is_item = attribute and attribute.subscripts and cache.objects == 1
        path = cache.path.rpartition("[")[0] if is_item else cache.path
        return [f"Fix: Store nothing in {path} while loading, or cache on disk."]
    entries = min(samples, cache.objects // _OBJECTS_PER_ENTRY)
    most = max(1, entries * room // cache.bytes)
    name = paths.local_name(cache.path)
    return [
        "Fix: Cache on disk, or bound it. Put this before the look-up:",
        text.code(f"if len({name}) >= {most}:", f"    {name}.clear()"),
    ]


def for_many_objects(holding: Holding) -> list[str]:
    if holding.type not in _SEQUENCES:
        return [_ON_DISK]
    name = paths.local_name(holding.path)
    return [
        "Fix: Keep the items in one buffer. Define this at module level:",
        text.code(_PACKED_LIST),
        "Then pack them, once they are all there:",
        text.code(f"{name} = PackedList({name})"),
    ]


def for_large_object(holding: Holding) -> list[str]:
    is_buffer = holding.type in ("numpy.ndarray", "torch.Tensor") and holding.objects == 1
    attribute = paths.last_attribute(holding.path)
    if not is_buffer or not attribute:
        return [_ON_DISK]
    mapped = f'np.load("{attribute.name}.npy", mmap_mode="c")'
    if holding.type == "torch.Tensor":
        mapped = f"torch.from_numpy({mapped})"
    how = "Fix: Save it once with np.save, and map the file, which all processes then share."
    if paths.is_module_global(attribute):
        return [how, text.code(f"{paths.local_name(holding.path)} = {mapped}")]
    # A mapped array that is pickled arrives as a full copy.
    if attribute.subscripts:
        return [f"{how} Open it in the worker, on first use, with {mapped}."]
    return [
        f"{how} In the class of {attribute.holder}, replace the assignment with:",
        handles.left_out_of_pickle({attribute.name: mapped}),
    ]
