"""A sampler's indices: the record that each stands for, its form as plain data, and how it is read.

An index is followed through torch's `Subset` and `ConcatDataset` before each read, in whichever
process loads, so that runs none of the user's code. A subclass that reads in its own way is not
followed, since its index may mean anything.
"""

from __future__ import annotations

import bisect
import hashlib
import operator
import pickle
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from pytest_dataloader.objects.fingerprints import fingerprint
from pytest_dataloader.objects.graph import attributes, is_a, is_array, is_tensor, safe_repr
from pytest_dataloader.objects.structure import items_of
from pytest_dataloader.protocol.programs import ObjectKey

#: No real index is nested deeper. This also stops at a list that holds itself.
_DEEPEST = 4
#: An object that pickles to more bytes than this holds data, and gets no key.
_LARGEST_KEY = 2**22
#: The objects of a pass are kept for replays until they have taken this many bytes.
_KEPT_BYTES = 2**24


def _reads_as(dataset: Any, kind: Any) -> bool:
    return getattr(type(dataset), "__getitem__", None) is kind.__getitem__


def is_view(dataset: Any) -> bool:
    return _reads_as(dataset, Subset) or _reads_as(dataset, ConcatDataset)


def record_of(dataset: Any, index: Any) -> str | None:
    """An expression such as `dataset.datasets[1][12]`. None if the index leads nowhere else."""
    path, index = innermost(dataset, index)
    return None if path == "dataset" else f"{path}[{index}]"


def innermost(dataset: Any, index: Any) -> tuple[str, Any]:
    """The expression of the dataset that holds the record, and the record's index there."""
    path = "dataset"
    try:
        position = operator.index(index)
        while is_view(dataset):
            step, dataset, position = _one_step(dataset, position)
            path += step
    except (TypeError, LookupError):
        return "dataset", index
    return path, position


def _one_step(view: Any, index: int) -> tuple[str, Any, int]:
    own = vars(view)
    if _reads_as(view, Subset):
        indices = own["indices"]
        if not (type(indices) in (list, tuple, range) or is_array(indices) or is_tensor(indices)):
            raise TypeError("reading these indices would run their own code")
        return ".dataset", own["dataset"], operator.index(indices[index])
    ends = own["cumulative_sizes"]
    if index < 0:
        index += ends[-1]
    part = bisect.bisect_right(ends, index)
    begin = ends[part - 1] if part else 0
    return f".datasets[{part}]", own["datasets"][part], index - begin


# An index goes to the controller, which may send it back for a replay, so it must hold none of
# the user's classes.


def plain(index: Any, depth: int = 0) -> Any:
    """The index in builtin types. Raises TypeError if it has no such form."""
    if type(index) in (int, str, float, bool):
        return index
    if is_tensor(index) or is_array(index):
        return index.tolist()
    if type(index) in (list, tuple) and depth < _DEEPEST:
        return type(index)(plain(item, depth + 1) for item in index)
    if is_a(index, str):
        return str(index)
    return operator.index(index)


def plain_request(request: Any, batched: bool) -> tuple[Any, tuple[Any, ...]]:
    """A sampler's request in builtin types, or None; and its indices, for showing."""
    try:
        copy = plain(request)
        return copy, tuple(copy) if batched else (copy,)
    except TypeError:
        is_batch = batched and is_a(request, (list, tuple, range))
        items = list(request) if is_batch else [request]
        if all(type(item) is int for item in items):
            return items, tuple(items)
        return None, tuple(safe_repr(item) for item in items)


class KeyMaker:
    """Gives keys to the indices of one pass that are objects. torch pickles those too."""

    def __init__(self) -> None:
        self._room = _KEPT_BYTES

    def request_of(self, request: Any, batched: bool) -> tuple[Any, tuple[Any, ...]]:
        """As `plain_request`, but with a key in place of each object."""
        copy, shown = plain_request(request, batched)
        if copy is not None or (batched and not is_a(request, (list, tuple))):
            return copy, shown
        try:
            keys = [self._key_of(index) for index in (items_of(request) if batched else [request])]
        except Exception:
            return None, shown
        return keys if batched else keys[0], tuple(keys)

    def _key_of(self, index: Any) -> ObjectKey:
        shown = safe_repr(index)
        if " at 0x" in shown or shown.endswith("..."):
            shown = type(index).__name__
        key = ObjectKey(f"{shown} #{_digest_of(index)}")
        key.members = tuple(map(_name_of, _members_of(index)))
        if self._room > 0:
            key.pickled = pickle.dumps(index)
            self._room -= len(key.pickled)
        return key


def restored(request: Any) -> Any:
    """The request as the sampler gave it, with new objects in place of its keys."""
    if type(request) is list:
        return list(map(restored, request))
    return (
        pickle.loads(request.pickled) if type(request) is ObjectKey and request.pickled else request
    )


class _ContentDigest(pickle.Pickler):
    """Digests a pickle that has nothing in it of the process that made it."""

    def __init__(self) -> None:
        self.digest, self._size = hashlib.blake2b(digest_size=6), 0
        super().__init__(self)
        # The memo would tell equal objects from identical ones.
        self.fast = True

    def write(self, data: Any) -> None:
        self._size += len(data)
        if self._size > _LARGEST_KEY:
            raise OverflowError
        self.digest.update(data)

    def persistent_id(self, obj: Any) -> str | None:
        """A tensor's pickle holds an address, and a set's order differs between processes."""
        if type(obj) in (set, frozenset):
            return " ".join(sorted(map(_digest_of, obj)))
        return str(fingerprint(obj, brief=True).digest) if is_tensor(obj) or is_array(obj) else None


def _digest_of(value: Any) -> str:
    pickler = _ContentDigest()
    pickler.dump(value)
    return pickler.digest.hexdigest()


def _members_of(group: Any) -> list[Any]:
    """The items of its one container, if it has nothing else or can itself be iterated."""
    own = list(attributes(group).values())
    containers = [each for each in own if type(each) in (list, tuple, dict)]
    if len(containers) != 1 or not (len(own) == 1 or hasattr(type(group), "__iter__")):
        return []
    return list(containers[0])


def _name_of(member: Any) -> str:
    """A sampler may stamp its rank on each record, so a record's own id goes first."""
    name = member.get("id") if type(member) is dict else attributes(member).get("id", member)
    return repr(name) if type(name) in (int, str) else f"#{_digest_of(member)}"


def read_samples(dataset: Any, request: Any, batched: bool) -> Any:
    """What torch's fetcher would give to `collate_fn`, or a list of the one unbatched sample."""
    if not batched:
        return [dataset[request]]
    if read_together := getattr(dataset, "__getitems__", None):
        return read_together(request)
    return [dataset[index] for index in request]


def read_sample(dataset: Any, index: Any, batched: bool = True) -> Any:
    """Reads one sample as torch would read it. `__getitems__` may give a batch in any form."""
    samples = read_samples(dataset, [index] if batched else index, batched)
    return samples[0] if type(samples) is list and len(samples) == 1 else samples
