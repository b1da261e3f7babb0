"""A worker's life around torch's own loop: joining the run, `worker_init_fn`, and leaving.

A spawned worker calls `boot` while it unpickles its start-up data, and a forked one inherits the
hook that `install` sets. A worker that ends before its slot says DONE counts as a crash.
"""

from __future__ import annotations

import _thread
import contextlib
import functools
import gc
import multiprocessing
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

import torch.utils.data

from pytest_dataloader.child.taps import provenance, queues
from pytest_dataloader.child.taps.install import join_run, let_go_on_failure
from pytest_dataloader.child.taps.reporter import Reporter, current_reporter, exit_now
from pytest_dataloader.compat import child_processes, loader_hooks, patches, process_state
from pytest_dataloader.model import changes
from pytest_dataloader.model.origins import origin_of
from pytest_dataloader.objects import inherited
from pytest_dataloader.objects.exceptions import current_stack, stack_of
from pytest_dataloader.protocol.faults import Assigned, Unguarded
from pytest_dataloader.protocol.programs import Train
from pytest_dataloader.protocol.progress import Lingering, Phase, ThreadState
from pytest_dataloader.protocol.setup import ProcessSetup
from pytest_dataloader.system import descriptors

#: The attribute that marks a process as a worker, from its start until it runs.
ASSIGNMENT = "_dataloader_worker"
#: With these start methods a worker needs no `boot`, or gets it with its preparation data.
PREPARED = ("fork", "spawn", "forkserver")
#: Holds the hooks that are never undone.
_for_life = contextlib.ExitStack()
#: Exit hooks that flush or close something are done within this time.
_SECONDS = 1.5


def assignment(process: Any, setup: ProcessSetup, init: Any, boot: object) -> tuple[Any, ...]:
    """What a worker is told. A new interpreter must need nothing of ours to unpickle it."""
    arguments = child_processes.arguments_of(process)
    found = [position for position, each in enumerate(arguments) if each is init]
    position = found[-1] if found and init is not None else None
    return position, setup if setup.start == "fork" else None, boot


@functools.cache
def install() -> None:
    child_processes.around_run(_run_if_worker)


@changes.tap(
    "A spawned worker's collector skips what was imported before any of the user's code, which "
    "shortens its exit.",
    test="test_a_spawned_worker_runs_its_finalizers",
)
def boot(setup: ProcessSetup) -> None:
    """Runs first in a spawned worker, before the main module or the dataset is loaded."""
    if setup.plan.only_watches:
        let_go_on_failure(setup.folder)
    else:
        # So far there are only torch's modules, which the collector would walk several times at
        # exit. None of the user's objects exists yet, so those are still collected and finalized.
        gc.freeze()
    install()
    patches.attempt(_join, setup)


def _join(setup: ProcessSetup) -> None:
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
            reporter.emit(Unguarded(frames[0]))
            exit_now(1)
        return real()

    _for_life.enter_context(loader_hooks.hooked("__iter__", iterate))


@changes.tap(
    "torch formats the stack when it seeds a worker, which is slow under pytest's frames.",
    test="test_workers_are_seeded_as_in_a_plain_loader",
)
def _seed_without_stack() -> None:
    """torch's loop begins with `manual_seed`, which formats the stack for each kind of device.

    A fork's stack holds all of pytest's frames, and formatting reads each one's source file.
    """

    def once(real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        undo.close()
        with patches.replace(traceback, "format_stack", lambda *_, **__: []):
            return real(*args, **kwargs)

    undo = patches.wrap(torch, "manual_seed", once)


def _run_if_worker(run: Callable[[], None]) -> None:
    process = multiprocessing.current_process()
    if ASSIGNMENT not in vars(process):
        return run()
    init_position, setup, _ = vars(process).pop(ASSIGNMENT)
    if setup:
        join_run(setup)
    if current_reporter().setup.is_foreign:
        return _run_foreign(run)
    for queue in queues.queues_of(process):
        queues.tap_in_worker(queue)
    _apply_experiment(process)
    if init_position is not None:
        init = child_processes.arguments_of(process)[init_position]
        reporting = functools.partial(patches.call, _initialise, init)
        child_processes.replace_argument(process, init_position, reporting)
    return _run(run)


@changes.experiment(
    "A worker gets the trainer's globals, or shares its tensors by name.",
    test="test_a_variable_that_spawn_loses_is_named",
)
def _apply_experiment(process: Any) -> None:
    reporter = current_reporter()
    experiment = reporter.plan.experiment
    if experiment.sharing_strategy:
        torch.multiprocessing.set_sharing_strategy(experiment.sharing_strategy)
    if experiment.variables:
        arguments = enumerate(child_processes.arguments_of(process))
        roots = {str(position): each for position, each in arguments}
        reporter.emit(Assigned(tuple(inherited.assign_variables(roots, experiment.variables))))


def _run(loop: Callable[[], None]) -> None:
    reporter = current_reporter()
    collections = _full_collections()
    reporter.slot.enter(Phase.INIT)
    if not reporter.plan.only_watches:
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
    if reporter.setup.start == "fork":
        _name_blind_spots(reporter, collections)
    if isinstance(reporter.plan.program, Train):
        reporter.report_memory()
        watch(reporter)
    reporter.slot.enter(Phase.DONE)
    # This closes a stream that was cut short. What that does is part of the worker's leaving.
    reporter.fetcher = None


def _run_foreign(run: Callable[[], None]) -> None:
    """A process of a loader that is not torch's counts as reading for all its life."""
    reporter = current_reporter()
    reporter.slot.enter(Phase.FETCH)
    reporter.slot.warmed = True
    try:
        run()
    except SystemExit as leaving:
        if leaving.code:
            raise
    except Exception as error:
        if not reporter.slot.dismissed:
            origin = provenance.ProvenanceTap(reporter.slot, None, reporter.setup.folder)
            reporter.report(Phase.FETCH, error, sample=origin.provenance_of(error))
        raise
    reporter.slot.enter(Phase.DONE)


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


def _initialise(init: Callable[[int], object], worker_id: int) -> None:
    """Runs the user's `worker_init_fn`, and reports its errors whole."""
    reporter = current_reporter()
    # A watched job's function may enable a faulthandler of its own.
    if not reporter.plan.only_watches:
        reporter.catch_crashes()
    try:
        init(worker_id)
    except BaseException as error:
        reporter.report_cuda(None, ())
        reporter.report(Phase.INIT, error)
        raise


# A worker that is still there a while after its loop has ended tells what it is waiting for.
#
# A signal from outside could not ask, since an interpreter that is being taken apart has given up
# its handlers, and would die of it.


@changes.tap(
    "A worker that is slow to leave tells what it waits for, from a thread that `threading` does "
    "not list.",
    test="test_an_exit_hook_sees_no_thread_of_the_plugins",
    blind_spot="Native code that keeps the interpreter's lock is not seen.",
)
def watch(reporter: Reporter) -> None:
    # `threading` does not list such a thread, so no exit hook of the user's will wait for it.
    # It cannot start at a limit on threads, and that must not end the worker.
    has_begun = threading.Event()
    with contextlib.suppress(RuntimeError):
        _thread.start_new_thread(_report, (reporter, has_begun))
        # Python 3.14 dumps no stack at a crash while some thread has not yet begun to run.
        has_begun.wait(_SECONDS)


def _timed(thread: threading.Thread) -> str | None:
    if not isinstance(thread, threading.Timer):
        return None
    return getattr(thread.function, "__name__", type(thread.function).__name__)


def _report(reporter: Reporter, has_begun: threading.Event) -> None:
    has_begun.set()
    time.sleep(_SECONDS)
    stacks = {number: stack_of(frame) for number, frame in sys._current_frames().items()}
    main = threading.main_thread()
    others = [
        ThreadState(thread.name, thread.daemon, stacks.get(thread.ident or 0, ()), _timed(thread))
        for thread in threading.enumerate()
        if thread is not main
    ]
    reporter.emit(Lingering(reporter.slot.place, stacks.get(main.ident or 0, ()), tuple(others)))
