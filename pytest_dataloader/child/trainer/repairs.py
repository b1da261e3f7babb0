"""Undoes, in a forked trainer, what pytest and the fork from it did.

What the user's own code set up stays as it is. Where the two cannot be told apart, the run gets a
caveat as soon as the difference could matter. Each repair has its row in `model.changes`.
"""

from __future__ import annotations

import contextlib
import gc
import logging
import multiprocessing.process
import multiprocessing.synchronize as locks
import signal
import subprocess
import sys
import warnings
from collections.abc import Mapping
from multiprocessing.reduction import ForkingPickler
from types import ModuleType
from typing import Any

import torch

from pytest_dataloader.child.taps.reporter import current_reporter
from pytest_dataloader.compat import process_state, torch_internals
from pytest_dataloader.model import changes
from pytest_dataloader.objects.graph import is_a, is_tensor, walk
from pytest_dataloader.objects.loaders import foreign, sources
from pytest_dataloader.protocol.plan import Plan
from pytest_dataloader.system import descriptors, openmp

_PYTEST_PACKAGES = ("_pytest", "pytest_timeout", "xdist", "execnet")


@changes.repair(
    "The test process's objects are frozen, since collecting its garbage would run finalizers "
    "twice. The trainer's own garbage is collected.",
    test="files_closed_by_the_collector",
    blind_spot="Under a memory limit, a caveat says when a worker's full collection skipped those "
    "objects.",
)
def shed_test_process(pytest_filters: list[Any]) -> None:
    # The test's garbage has finalizers, such as those that delete temporary folders.
    gc.freeze()
    process_state.forget_exit_handlers()
    _drop_pytest_signal_handlers()
    _drop_pytest_warning_filters(pytest_filters)
    _drop_pytest_log_handlers()
    process_state.forget_parents_processes()
    descriptors.part_offsets()


def _is_pytests(value: Any) -> bool:
    module = str(getattr(value, "__module__", ""))
    return module.partition(".")[0] in _PYTEST_PACKAGES


@changes.repair(
    "pytest-timeout's alarm handler would fail the trainer. Other handlers stay.",
    test="own_alarm_handler",
)
def _drop_pytest_signal_handlers() -> None:
    for number in (signal.SIGALRM, signal.SIGTERM, signal.SIGCHLD):
        if _is_pytests(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)


@changes.repair(
    "pytest's `-W error` is not in training. Filters that the test or the source added stay.",
    test="warnings_made_errors",
)
def _drop_pytest_warning_filters(pytest_filters: list[Any]) -> None:
    """`-W error` is for the test. In training a warning is printed and loading goes on."""
    # By identity, since the user's code may have added an equal filter.
    dropped = {id(rule) for rule in pytest_filters if rule[0] == "error"}
    filters: Any = warnings.filters
    kept = [rule for rule in filters if id(rule) not in dropped]
    warnings.resetwarnings()
    filters += kept
    process_state.print_warnings()


@changes.repair(
    "pytest's log handlers keep every record, which would look like a leak.",
    test="test_log_records_are_not_kept",
)
def _drop_pytest_log_handlers() -> None:
    """They keep every record, which would look like a leak, and show none of them."""
    root = logging.getLogger()
    root.handlers = [handler for handler in root.handlers if not _is_pytests(handler)]


@changes.repair(
    "pytest's conftests share one name, by which only one of them can be pickled.",
    test="test_datasets_in_test_files_and_conftests_reach_spawned_workers",
)
def rename_modules(modules: Mapping[str, ModuleType]) -> None:
    """Gives conftests that share one name a name each, by which their classes can be pickled."""
    for name, module in modules.items():
        sys.modules[name] = module
        for value in vars(module).values():
            if callable(value) and getattr(value, "__module__", None) == module.__name__:
                value.__module__ = name


@changes.repair(
    "A lock that the test made under its own default would be made for the cell's in training.",
    test="counter_of_the_default_context",
    blind_spot="A caveat says that a lock was made again.",
)
def name_locks(plan: Plan) -> None:
    """A lock that was made for fork has no name by which a spawned worker could open it.

    That is a real fault, unless it came about because the test process's default is not the
    cell's, or because the `start` setting overruled the user's choice.
    """
    user_chose = multiprocessing.get_start_method(allow_none=True) is not None
    if plan.cell.start in ("main", "fork") or (user_chose and not plan.forced_start):
        return
    inherited = process_state.existing_locks()

    def reduce_lock(lock: Any) -> Any:
        is_our_doing = plan.forced_start or any(lock is each for each in inherited)
        if is_our_doing and process_state.was_made_for_fork(lock):
            process_state.make_again_for_spawn(lock)
            current_reporter().caveat(
                f"a multiprocessing lock that was made for fork was made again for "
                f"{plan.cell.start}; one from get_context('fork') would fail there"
            )
        return object.__reduce_ex__(lock, 2)

    for kind in (locks.Lock, locks.RLock, locks.Semaphore, locks.BoundedSemaphore):
        ForkingPickler.register(kind, reduce_lock)


def take_over_objects(source: Any, built_in_test: bool) -> None:
    """Makes what the source holds the trainer's own, as far as that can be done."""
    has_helpers = _adopt_helpers(source)
    if built_in_test:
        reporter = current_reporter()
        reporter.roots = {"dataset": sources.dataset_of(source)}
        _own_shared_tensors(reporter.roots, has_helpers)
        # Building the objects may be what started the pool, and training would then have it.
        # But the forks of a loader that is not torch's keep all their threads, and would hang for
        # what an earlier test has done.
        is_foreign = foreign.is_black_box(source) and not sources.inner_loaders(source)
        if openmp.was_used and not is_foreign:
            openmp.start_pool()


@changes.repair(
    "Only a process's parent may ask whether it is alive, and in training that is the trainer.",
    test="sampler_that_asks_after_its_helpers",
)
def _adopt_helpers(source: Any) -> bool:
    """Lets the trainer ask after the test's child processes, as only their parent may.

    True if the source holds one.
    """
    kinds = (multiprocessing.process.BaseProcess, subprocess.Popen)
    # A running iterator's workers stay the test's, which may go on reading from them.
    held = walk({"source": source}, code=True, stop=torch_internals.is_iterator)
    helpers = [value for _, value in held if is_a(value, kinds)]
    adopted = [process_state.adopt(helper) for helper in helpers]
    return any(adopted)


@changes.repair(
    "Tensors that the test shared must count toward the limit, and keep the test's values.",
    test="test_the_users_objects_are_untouched",
    blind_spot="They stay shared with a helper process, and a caveat says that they are not "
    "counted.",
)
def _own_shared_tensors(roots: Mapping[str, Any], has_helpers: bool) -> None:
    """Copies tensors that the test process shared: they then count, and writes stay here."""
    # By the old storage's address. That storage is kept too, so that the address stays its own.
    copies: dict[int, tuple[Any, Any]] = {}
    for path, tensor in walk(roots):
        with contextlib.suppress(NotImplementedError), torch.no_grad():
            if not (is_tensor(tensor) and not tensor.is_cuda and tensor.is_shared()):
                continue
            if has_helpers:
                caveat = f"{path} stays shared with the test's helper process, and is not counted"
                current_reporter().caveat(caveat)
                continue
            old = tensor.untyped_storage()
            if old.data_ptr() not in copies:
                copies[old.data_ptr()] = old, old.clone().share_memory_()
            _, new = copies[old.data_ptr()]
            tensor.set_(new, tensor.storage_offset(), tensor.shape, tensor.stride())
