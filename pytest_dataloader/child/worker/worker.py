"""A worker's life around torch's own loop: joining the run, `worker_init_fn`, and leaving.

A spawned worker calls `boot` while it unpickles its start-up data, and every worker runs as a
`WatchedProcess`.
A worker that ends before its slot says DONE counts as a crash.
"""

from __future__ import annotations

import contextlib
import gc
import multiprocessing.process
import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch.utils.data

from pytest_dataloader.child.taps.install import join_run
from pytest_dataloader.child.taps.reporter import Reporter, current_reporter, exit_now, is_attached
from pytest_dataloader.child.worker import lingering
from pytest_dataloader.compat import loader_hooks, process_state
from pytest_dataloader.model.origins import origin_of
from pytest_dataloader.objects.exceptions import current_stack
from pytest_dataloader.protocol.programs import Train
from pytest_dataloader.protocol.progress import Note, Phase
from pytest_dataloader.protocol.setup import ProcessSetup
from pytest_dataloader.system import descriptors

#: Holds the hooks that are never undone.
_for_life = contextlib.ExitStack()


def boot(setup: ProcessSetup) -> None:
    """Runs first in a spawned worker, before the main module or the dataset is loaded."""
    # So far there are only torch's modules, which the collector would walk several times at exit.
    # None of the user's objects exists yet, so all of those are still collected and finalized.
    gc.freeze()
    join_run(setup)
    if limit := setup.plan.settings.open_files:
        descriptors.set_limit(limit, own=current_reporter().descriptors)
    if setup.in_script and not setup.plan.only_watches:
        _stop_unguarded_script()


def _stop_unguarded_script() -> None:
    def iterate(loader: Any, real: Callable[[], Any]) -> Any:
        reporter = current_reporter()
        if process_state.is_importing_main() and (
            loader.num_workers or reporter.plan.settings.workers
        ):
            frames = [frame for frame in current_stack() if origin_of(frame.file) == "user"]
            reporter.emit(Note("unguarded", frames[0]))
            exit_now(1)
        return real()

    _for_life.enter_context(loader_hooks.hooked("__iter__", iterate))


def _seed_without_stack() -> None:
    """torch's loop begins with `manual_seed`, which formats the stack for each kind of device.

    A fork's stack holds all of pytest's frames, and formatting reads each one's source file.
    """
    real_seed, real_format = torch.manual_seed, traceback.format_stack

    def once(seed: int) -> Any:
        torch.manual_seed, traceback.format_stack = real_seed, lambda *_, **__: []
        try:
            return real_seed(seed)
        finally:
            traceback.format_stack = real_format

    torch.manual_seed = once


class WatchedProcess(multiprocessing.process.BaseProcess):
    setup: ProcessSetup

    def run(self) -> None:
        _run(self.setup, super().run)


def _run(setup: ProcessSetup, loop: Callable[[], None]) -> None:
    if not is_attached():
        join_run(setup)
    reporter = current_reporter()
    collections = _full_collections()
    reporter.slot.enter(Phase.INIT)
    _seed_without_stack()
    try:
        loop()
    except SystemExit:
        raise
    except BaseException:
        if reporter.plan.only_watches:
            raise
        # A tap has reported the error, and its traceback would show only the plugin's frames.
        sys.exit(1)
    if setup.start == "fork":
        _name_blind_spots(reporter, collections)
    if isinstance(reporter.plan.program, Train):
        reporter.report_memory()
        lingering.watch(reporter)
    reporter.slot.enter(Phase.DONE)
    # This closes a stream that was cut short. What that does is part of the worker's leaving.
    reporter.fetcher = None


def _full_collections() -> int:
    return int(gc.get_stats()[-1]["collections"])


def _name_blind_spots(reporter: Reporter, collections_before: int) -> None:
    """Says where this worker did something that a repair of its trainer may have made harmless."""
    if reporter.setup.lost_openmp and torch.get_num_threads() > 1:
        reporter.caveat(
            "a forked worker uses several threads, and hangs if its trainer has used OpenMP; that "
            "cannot be told in a fork of the test process, so set trainer=fresh"
        )
    settings = reporter.plan.settings
    counts_memory = (settings.memory or settings.worker_memory) and reporter.setup.is_forked
    if counts_memory and _full_collections() > collections_before:
        reporter.caveat(
            "a worker's garbage collection left out the objects of the test process, whose pages "
            "it would copy in training; trainer=fresh counts them"
        )


class ReportingInit:
    """The user's `worker_init_fn`, with its errors reported whole."""

    def __init__(self, function: Callable[[int], object]) -> None:
        self.function = function

    def __call__(self, worker_id: int) -> None:
        reporter = current_reporter()
        reporter.catch_crashes()
        try:
            self.function(worker_id)
        except BaseException as error:
            reporter.report_cuda(None, ())
            reporter.report(Phase.INIT, error)
            raise
