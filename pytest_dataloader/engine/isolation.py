"""Makes the trainer, a fork of the test process, behave as a training script's own process."""

from __future__ import annotations

import atexit
import contextlib
import gc
import multiprocessing.forkserver
import multiprocessing.process
import multiprocessing.resource_tracker
import multiprocessing.synchronize as locks
import multiprocessing.util
import os
import re
import resource
import signal
import sys
import warnings
import weakref
from collections.abc import Mapping
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from . import descriptors
from .graph import is_tensor, walk

#: torch's advice about conditions that a cell sets on purpose.
_OUR_DOING = re.compile(
    "This DataLoader will create"
    "|.*pin_memory"
    r"|.*use of fork\(\) may lead to deadlocks"
    "|Got pickle error when attempting to start a worker",
    re.IGNORECASE,
)


def redirect_output(folder: str) -> None:
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    for number, name in ((1, "stdout"), (2, "stderr")):
        with open(os.path.join(folder, name), "ab") as file:
            os.dup2(file.fileno(), number)
        stream = open(number, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
        setattr(sys, name, stream)
    # A spawned worker that is killed would lose what it has buffered.
    os.environ["PYTHONUNBUFFERED"] = "1"


def shed_test_process() -> None:
    # The test's garbage has finalizers, such as those that delete temporary folders.
    gc.freeze()
    atexit._clear()
    finalize: Any = weakref.finalize
    for entry in finalize._registry.values():
        entry.atexit = False
    finalize._registered_with_atexit = False
    for number in (signal.SIGCHLD, signal.SIGALRM, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    # A fork of a process that has used OpenMP hangs at its next parallel operation.
    torch.set_num_threads(1)
    descriptors.part_offsets()


def settle_warnings() -> None:
    """`-W error` is for the test. In training a warning is printed and loading goes on."""
    filters: Any = warnings.filters
    kept = [rule for rule in filters if rule[0] != "error"]
    warnings.resetwarnings()
    filters += [("ignore", _OUR_DOING, Warning, None, 0), *kept]

    def show(message: Any, category: Any, filename: str, lineno: int, *_: Any) -> None:
        sys.stderr.write(warnings.formatwarning(message, category, filename, lineno))

    warnings.showwarning = show  # type: ignore[assignment]


def reset_multiprocessing(folder: str, start: str) -> None:
    process: Any = multiprocessing.process
    util: Any = multiprocessing.util
    process._children = set()
    process.current_process()._config.update(daemon=False, tempdir=folder)
    util._finalizer_registry.clear()
    util._run_after_forkers()
    server: Any = multiprocessing.forkserver
    server._forkserver.__init__()
    # What would go to the resource tracker goes to a file. The warden plays it back, so named
    # semaphores and blocks are removed even when every process of the run is killed.
    tracker: Any = multiprocessing.resource_tracker
    tracker._resource_tracker.__init__()
    flags = os.O_CREAT | os.O_WRONLY | os.O_APPEND
    tracker._resource_tracker._fd = os.open(os.path.join(folder, "resources"), flags)
    if start != "main":
        multiprocessing.set_start_method(start, force=True)
    for kind in (locks.Lock, locks.RLock, locks.Semaphore, locks.BoundedSemaphore):
        ForkingPickler.register(kind, _reduce_lock)


def _reduce_lock(lock: Any) -> Any:
    """A lock made before the cell chose spawn has no name to be opened by. In training it has."""
    inner = lock._semlock
    if inner.name is None:
        context = multiprocessing.get_context("spawn")
        locks.SemLock.__init__(lock, inner.kind, inner._get_value(), inner.maxvalue, ctx=context)
    return object.__reduce_ex__(lock, 2)


def own_shared_tensors(roots: Mapping[str, Any]) -> None:
    """Copies tensors that the test process shared: they then count, and writes stay here."""
    copies: dict[int, Any] = {}
    for _, tensor in walk(roots):
        with contextlib.suppress(NotImplementedError), torch.no_grad():
            if is_tensor(tensor) and not tensor.is_cuda and tensor.is_shared():
                old = tensor.untyped_storage()
                if old.data_ptr() not in copies:
                    copies[old.data_ptr()] = old, old.clone().share_memory_()
                new = copies[old.data_ptr()][1]
                tensor.set_(new, tensor.storage_offset(), tensor.shape, tensor.stride())


def limit_open_files(limit: int) -> None:
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (limit, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
