"""Undoes, in a forked trainer, what pytest and the fork from it did.

What the user's own code set up stays as it is. Where the two cannot be told apart, the run gets a
caveat as soon as the difference could matter.
"""

from __future__ import annotations

import contextlib
import gc
import multiprocessing.forkserver
import multiprocessing.process
import multiprocessing.synchronize as locks
import multiprocessing.util
import os
import signal
import subprocess
import sys
import warnings
from collections.abc import Callable, Mapping
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from pytest_dataloader.compat import exit_handlers
from pytest_dataloader.objects.graph import is_a, is_tensor, walk
from pytest_dataloader.protocol.plan import Plan
from pytest_dataloader.runner import baseline
from pytest_dataloader.system import descriptors, openmp, processes

Caveat = Callable[[str], None]
_PYTEST_PACKAGES = ("_pytest", "pytest_timeout", "xdist", "execnet")


def shed_test_process() -> None:
    # The test's garbage has finalizers, such as those that delete temporary folders.
    gc.freeze()
    exit_handlers.forget_handlers()
    _drop_pytest_signal_handlers()
    _drop_pytest_warning_filters()
    _forget_multiprocessing()
    descriptors.part_offsets()


def _drop_pytest_signal_handlers() -> None:
    for number in (signal.SIGALRM, signal.SIGTERM, signal.SIGCHLD):
        module = str(getattr(signal.getsignal(number), "__module__", ""))
        if module.partition(".")[0] in _PYTEST_PACKAGES:
            signal.signal(number, signal.SIG_DFL)


def _drop_pytest_warning_filters() -> None:
    """`-W error` is for the test. In training a warning is printed and loading goes on."""
    from_pytest = {id(rule) for rule in baseline.pytest_filters if rule[0] == "error"}
    filters: Any = warnings.filters
    kept = [rule for rule in filters if id(rule) not in from_pytest]
    warnings.resetwarnings()
    filters += kept

    # pytest records warnings in a list, which no one would read here.
    module: Any = warnings
    module._showwarnmsg_impl = lambda each: sys.stderr.write(module._formatwarnmsg(each))


def _forget_multiprocessing() -> None:
    process: Any = multiprocessing.process
    util: Any = multiprocessing.util
    server: Any = multiprocessing.forkserver
    process._children = set()
    process.current_process()._config.update(daemon=False)
    util._finalizer_registry.clear()
    util._run_after_forkers()
    server._forkserver.__init__()


def name_locks(plan: Plan, caveat: Caveat) -> None:
    """A lock that was made for fork has no name by which a spawned worker could open it.

    That is a real fault, unless it came about because the test process's default is not the
    cell's, or because the `start` setting overruled the user's choice.
    """
    util: Any = multiprocessing.util
    default_differs = multiprocessing.get_start_method(allow_none=True) is None
    if plan.cell.start in ("main", "fork") or not (default_differs or plan.forced_start):
        return
    inherited = list(util._afterfork_registry.values())

    def reduce_lock(lock: Any) -> Any:
        inner = lock._semlock
        if inner.name is None and (plan.forced_start or any(lock is each for each in inherited)):
            spawn = multiprocessing.get_context("spawn")
            locks.SemLock.__init__(lock, inner.kind, inner._get_value(), inner.maxvalue, ctx=spawn)
            caveat(
                f"a multiprocessing lock that was made for fork was made again for "
                f"{plan.cell.start}; one from get_context('fork') would fail there"
            )
        return object.__reduce_ex__(lock, 2)

    for kind in (locks.Lock, locks.RLock, locks.Semaphore, locks.BoundedSemaphore):
        ForkingPickler.register(kind, reduce_lock)


def adopt_helpers(roots: Mapping[str, Any]) -> bool:
    """Lets the trainer ask after the test's child processes, as only their parent may.

    True if the user's objects hold one.
    """
    held = False
    for _, value in walk(roots, code=True):
        if is_a(value, multiprocessing.process.BaseProcess) and value._popen:
            if value._parent_pid != os.getpid():
                value._parent_pid = os.getpid()
                value._popen.poll = _poller(value._popen, lambda flag=os.WNOHANG: not flag)
                held = True
        elif is_a(value, subprocess.Popen) and not processes.is_own_child(value.pid):
            value._internal_poll = _poller(value, lambda **_: False)
            held = True
    return held


def _poller(popen: Any, waits: Callable[..., bool]) -> Callable[..., int | None]:
    def poll(*args: Any, **kwargs: Any) -> int | None:
        if popen.returncode is None:
            popen.returncode = processes.status_of(popen.pid, wait=waits(*args, **kwargs))
        code: int | None = popen.returncode
        return code

    return poll


def own_shared_tensors(roots: Mapping[str, Any], has_helpers: bool, caveat: Caveat) -> None:
    """Copies tensors that the test process shared: they then count, and writes stay here."""
    copies: dict[int, Any] = {}
    for path, tensor in walk(roots):
        with contextlib.suppress(NotImplementedError), torch.no_grad():
            if not (is_tensor(tensor) and not tensor.is_cuda and tensor.is_shared()):
                continue
            if has_helpers:
                caveat(f"{path} stays shared with the test's helper process, and is not counted")
                continue
            old = tensor.untyped_storage()
            if old.data_ptr() not in copies:
                copies[old.data_ptr()] = old, old.clone().share_memory_()
            new = copies[old.data_ptr()][1]
            tensor.set_(new, tensor.storage_offset(), tensor.shape, tensor.stride())


def restore_openmp() -> None:
    """For objects that the test built: building them may be what started the pool."""
    if openmp.was_used:
        openmp.start_pool()
