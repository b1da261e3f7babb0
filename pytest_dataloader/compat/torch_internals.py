"""Every use of torch's private names.

A hook whose name this release lacks is left out. `missing` says what is lost with it, and that
becomes a caveat of the run.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
import traceback
from collections.abc import Iterator
from typing import Any

import torch
import torch.utils.data.dataloader as _dataloader
from torch.multiprocessing import reductions as _reductions

from pytest_dataloader.compat import patches
from pytest_dataloader.compat.patches import Around
from pytest_dataloader.model.origins import origin_of

_STORAGE = torch.UntypedStorage
_KIND = getattr(_dataloader, "_DatasetKind", None)
_ITERATOR = getattr(_dataloader, "_BaseDataLoaderIter", None)
_WRAPPER = getattr(getattr(torch, "_utils", None), "ExceptionWrapper", None)
_ALLOCATORS = ("_new_using_fd_cpu", "_new_using_filename_cpu")
_SHARERS = ("_share_fd_cpu_", "_share_filename_cpu_")


@functools.cache
def import_ahead() -> None:
    """Imports what loading imports at first use, once and not in every fork."""
    with contextlib.suppress(ImportError), torch.autograd.profiler.record_function("imports"):
        for name in (
            "multiprocessing.resource_sharer",
            "multiprocessing.synchronize",
            "numpy.random",
        ):
            importlib.import_module(name)


def tells_of_dead_worker(error: BaseException) -> bool:
    """Whether torch's SIGCHLD handler raised it, which interrupts whatever code is running."""
    return any(
        frame.f_globals.get("__name__") == "torch.utils.data._utils.signal_handling"
        for frame, _ in traceback.walk_tb(error.__traceback__)
    )


def can_watch_fetches() -> bool:
    return hasattr(_KIND, "create_fetcher")


def can_watch_sharing() -> bool:
    names = (*_ALLOCATORS, *_SHARERS, "_new_shared_fd_cpu")
    return all(hasattr(_STORAGE, name) for name in names) and hasattr(_reductions, "StorageWeakRef")


def missing() -> list[str]:
    features = {
        "the fetch hook: findings name no index, and samples are not compared": can_watch_fetches(),
        "the allocation hooks: a full /dev/shm is told only from errors": can_watch_sharing(),
        "the sampler hook: its memory is not attributed": hasattr(_ITERATOR, "_next_index"),
        "the error hook: errors that a wrapper swallows are missed": hasattr(_WRAPPER, "reraise"),
    }
    return [f"torch {torch.__version__} lacks {what}" for what, has in features.items() if not has]


def around_create_fetcher(around: Around) -> None:
    patches.wrap(_KIND, "create_fetcher", around)


def around_next_index(around: Around) -> None:
    patches.wrap(_ITERATOR, "_next_index", around)


def around_reraise(around: Around) -> None:
    patches.wrap(_WRAPPER, "reraise", around)


def around_pin_thread(around: Around) -> None:
    patches.wrap(getattr(torch.utils.data._utils, "pin_memory", None), "_pin_memory_loop", around)


def around_sharing(allocate: Around, share: Around) -> None:
    """Hooks a new shared storage and the move of one. `named` is the file_system strategy."""
    for named in (False, True):
        patches.wrap(_STORAGE, _ALLOCATORS[named], functools.partial(allocate, named))
        patches.wrap(_STORAGE, _SHARERS[named], functools.partial(share, named))


def around_default_group(around: Around) -> None:
    """Every question to `torch.distributed` comes down to this, however it was imported."""
    world = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_World", None)
    real: Any = getattr(world, "default_pg", None)
    if isinstance(real, property) and real.fget:
        patches.replace(world, "default_pg", real.getter(patches.stand_in(real.fget, around)))


def hooked_iterators(
    start: Around, take: Around
) -> Iterator[contextlib.AbstractContextManager[None]]:
    """Hooks the beginning of each pass, and each batch, in every class of loader iterator.

    The base class and `__next__` are left alone, since their warnings name their caller's line.
    """
    if _ITERATOR is not None:
        for name, around in (("__init__", start), ("_reset", start), ("_next_data", take)):
            yield patches.hooked_below(_ITERATOR, name, around)


def starter_of(arguments: tuple[Any, ...]) -> tuple[Any, Any]:
    """The loader whose iterator is starting a worker with these arguments, and its init function.

    Both are None if the process that is being started is no loader's worker.
    """
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        code = frame.f_code
        if code.co_name == "__init__" and code.co_varnames[:2] == ("self", "loader"):
            own = getattr(frame.f_locals["self"], "__dict__", {})
            if "_dataset" in own and any(_carries(each, own["_dataset"]) for each in arguments):
                return frame.f_locals["loader"], own.get("_worker_init_fn")
        if code.co_name != "start" and origin_of(code.co_filename) != "plugin":
            break
    return None, None


def _carries(argument: Any, dataset: Any) -> bool:
    """From torch 2.14 a worker gets its dataset in a list of one, which it empties."""
    is_holder = type(argument) is list and len(argument) == 1
    return argument is dataset or (is_holder and argument[0] is dataset)


def parts_of(iterator: Any) -> dict[str, Any]:
    """The user's objects that it loads from. Its loader may be gone."""
    return {name: vars(iterator).get(f"_{name}") for name in ("dataset", "collate_fn")}


def unobserved() -> Any:
    """A context in which tensor operations skip subclasses' and modes' Python hooks."""
    return getattr(torch._C, "DisableTorchFunction", contextlib.nullcontext)()


def has_own_operators(tensor: Any) -> bool:
    """Whether its class computes in Python, which `unobserved` does not turn off."""
    kinds = (kind for kind in type(tensor).__mro__ if not kind.__module__.startswith("torch"))
    return any("__torch_dispatch__" in vars(kind) for kind in kinds)


def base_of(tensor: Any) -> Any:
    """The tensor that this one is a view of, or else itself."""
    with unobserved():
        base = getattr(tensor, "_base", None)
    return tensor if base is None else base


def storage_on(descriptor: int, size: int) -> Any:
    return _STORAGE._new_shared_fd_cpu(descriptor, size)


def storage_key(storage: Any) -> int:
    return int(storage._cdata)


def weak_storage(storage: Any) -> Any:
    return _reductions.StorageWeakRef(storage)


def reduce_storage(storage: Any) -> Any:
    return _reductions.reduce_storage(storage)


def reduce_tensor(tensor: Any) -> Any:
    return _reductions.reduce_tensor(tensor)


def stream_of(fetcher: Any) -> Any:
    """A stream fetcher's iterator over the dataset; None for a map-style fetcher."""
    return getattr(fetcher, "dataset_iter", None)


def set_stream(fetcher: Any, iterator: Any) -> None:
    fetcher.dataset_iter = iterator


def set_options(loader: Any, **options: Any) -> None:
    """Writes options that a loader refuses to have changed after it is built."""
    if "multiprocessing_context" in options:
        loader.multiprocessing_context = options.pop("multiprocessing_context")
    vars(loader).update(options)


def take_live_iterator(loader: Any) -> Any:
    """Detaches the iterator that keeps a loader's persistent workers."""
    iterator = vars(loader).get("_iterator")
    vars(loader)["_iterator"] = None
    if vars(loader).get("_initial_iter_for_state_dict"):
        # StatefulDataLoader would take the iterator that its state_dict() started.
        vars(loader)["_initial_iter_for_state_dict"] = False
    return iterator


def has_foreign_workers(iterator: Any) -> bool:
    return any(worker._parent_pid != os.getpid() for worker in getattr(iterator, "_workers", ()))


def shut_down_own_workers(iterator: Any) -> bool:
    """False if its workers belong to another process."""
    if has_foreign_workers(iterator):
        return False
    if getattr(iterator, "_workers", ()):
        iterator._shutdown_workers()
    return True


def dataset_of(iterator: Any) -> Any:
    return getattr(iterator, "_dataset", None)


def loader_like(iterator: Any) -> Any:
    """A loader that would make such an iterator, for one whose own loader is gone."""
    own = vars(iterator)
    options = {name: own.get(f"_{name}") for name in ("collate_fn", "worker_init_fn")}
    options |= {name: own[f"_{name}"] for name in ("num_workers", "pin_memory", "timeout")}
    options["prefetch_factor"] = own.get("_prefetch_factor")
    requests, is_batched = own["_index_sampler"], own["_auto_collation"]
    if isinstance(own["_dataset"], torch.utils.data.IterableDataset):
        options["batch_size"] = requests.batch_size if is_batched else None
        options["drop_last"] = own["_drop_last"]
    elif type(requests) is torch.utils.data.BatchSampler:
        options |= {name: vars(requests)[name] for name in ("sampler", "batch_size", "drop_last")}
    elif is_batched:
        options["batch_sampler"] = requests
    else:
        options |= {"sampler": requests, "batch_size": None}
    return torch.utils.data.DataLoader(own["_dataset"], **options)


def is_iterator(value: Any) -> bool:
    return _ITERATOR is not None and issubclass(type(value), _ITERATOR)


def pretend_to_be_worker(**info: Any) -> None:
    """Makes `get_worker_info()` answer in this process."""
    worker = torch.utils.data._utils.worker
    worker._worker_info = worker.WorkerInfo(**info)


def cuda_is_lost_to_fork() -> bool:
    return bool(getattr(torch.cuda, "_is_in_bad_fork", bool)())
