"""The trainer process: plays the training script for one run."""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing
import multiprocessing.spawn
import os
import pickle
import signal
import traceback
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NoReturn

import torch

from pytest_dataloader.child.taps.install import join_run
from pytest_dataloader.child.taps.reporter import current_reporter
from pytest_dataloader.child.trainer import (
    conditions,
    repairs,
    script,
    warm_spawn,
    worker_context,
    workers,
)
from pytest_dataloader.child.trainer.loop import CallbackFailed, Loop
from pytest_dataloader.child.trainer.pacing import Pacer
from pytest_dataloader.child.trainer.referee import PlainObserver, Referee
from pytest_dataloader.compat import resource_tracker, torch_internals
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.objects import generators, import_effects, open_files, sources
from pytest_dataloader.protocol.channel import Channel
from pytest_dataloader.protocol.job import Job, Script
from pytest_dataloader.protocol.progress import Note, Phase
from pytest_dataloader.protocol.setup import OWN_HASH_SEED, ProcessSetup, TrainerSetup
from pytest_dataloader.system import descriptors, openmp
from pytest_dataloader.system.interpreter import make_importable
from pytest_dataloader.system.shm import emulated
from pytest_dataloader.system.streams import flush_streams


def _caveat(text: str) -> None:
    current_reporter().caveat(text)


def _use_folder(folder: str) -> None:
    """multiprocessing then keeps its sockets where the reaper removes them."""
    process: Any = multiprocessing.current_process()
    process._config["tempdir"] = folder


def run_forked(job: Job, brief: TrainerSetup) -> NoReturn:
    setup = brief.setup
    repairs.shed_test_process()
    _use_folder(setup.folder)
    chosen = job.chosen_start
    for module, effects in import_effects.behind(job.source, brief.effects):
        import_effects.set_filters_again(module, effects)
        if effects.chooses_start:
            chosen = multiprocessing.get_start_method(allow_none=True)
    conditions.set_default_start(setup.plan, chosen)
    repairs.name_locks(setup.plan, _caveat)
    if not brief.openmp_is_safe:
        torch.set_num_threads(1)
    # Only objects that the test built get the pool back.
    pool_is_lost = openmp.was_used and not sources.is_built(job.source)
    setup = replace(
        setup,
        gpu=setup.gpu and not torch_internals.cuda_is_lost_to_fork(),
        lost_openmp=pool_is_lost or not brief.openmp_is_safe,
    )
    _Trainer(job, replace(brief, setup=setup)).run()


def run_fresh(path: str) -> NoReturn:
    """The entry of a trainer that is a new interpreter."""
    if os.environ.pop(OWN_HASH_SEED, None):
        del os.environ["PYTHONHASHSEED"]
    with open(path, "rb") as file:
        brief, preparation, chosen, data = pickle.load(file)
    setup: ProcessSetup = brief.setup
    _use_folder(setup.folder)
    make_importable(setup.modules)
    conditions.set_default_start(setup.plan, None)
    try:
        job = _unpack(preparation, data)
    except BaseException as error:
        reason = f"a new interpreter cannot load it ({type(error).__name__}: {error})"
        Channel(setup.folder).emit(Note("not_begun", reason.partition("\n")[0]))
        os._exit(0)
    if chosen:
        multiprocessing.set_start_method(chosen, force=True)
    if setup.plan.plain:
        Referee(job, setup.plan, Channel(setup.folder)).run()
    if setup.plan.forced_start:
        repairs.name_locks(setup.plan, _caveat)
    _Trainer(job, brief).run()


def _unpack(preparation: dict[str, Any], data: bytes) -> Job:
    process: Any = multiprocessing.current_process()
    # A main module with no guard then fails as it does under spawn, and starts no run of its own.
    process._inheriting = True
    multiprocessing.spawn.prepare(preparation)
    del process._inheriting
    sent: tuple[Job, list[Any]] = pickle.loads(data)
    job, shared_tensors = sent
    for tensor in shared_tensors:
        tensor.share_memory_()
    return job


class _Trainer:
    def __init__(self, job: Job, brief: TrainerSetup) -> None:
        self._job, self._plan = job, brief.setup.plan
        folder = brief.setup.folder
        resource_tracker.stand_in(folder, _caveat)
        worker_context.skip_main_module()
        if self._plan.backend == "emulated":
            emulated.begin(folder)
        if brief.template_socket is not None:
            warm_spawn.use_template(
                brief.template_socket, private_mount=self._plan.backend == "tmpfs"
            )
        join_run(brief.setup)
        self._reporter = current_reporter()
        self._reporter.slot.worker = -1
        self._pacer = Pacer(brief.container)
        if limit := self._plan.settings.open_files:
            users = open_files.held_by(job.source)
            descriptors.set_limit(limit, [n for n in descriptors.open_now() if n not in users])

    def run(self) -> NoReturn:
        self._reporter.slot.enter(Phase.SOURCE)
        with self._reporting():
            if self._job.prepare:
                self._job.prepare()
            if isinstance(self._job.source, Script):
                self._run_script(self._job.source)
            else:
                self._run_source()
        self._finish()

    def _begin(self) -> None:
        generators.seed_globals(self._plan.settings.seed)
        self._reporter.note_memory_baseline()

    def _run_source(self) -> None:
        built_in_test = sources.is_built(self._job.source) and not self._plan.fresh
        job = sources.resolved(self._job)
        if not self._plan.fresh:
            self._take_over_from_test(job.source, built_in_test)
        self._begin()
        loop = Loop(job, self._pacer, built_in_test)
        loop.run(loop.build())

    def _take_over_from_test(self, source: Any, built_in_test: bool) -> None:
        roots = {"source": source}
        has_helpers = repairs.adopt_helpers(roots)
        if built_in_test:
            self._reporter.roots = {"dataset": sources.dataset_of(source)}
            repairs.own_shared_tensors(self._reporter.roots, has_helpers, _caveat)
            repairs.restore_openmp()

    def _run_script(self, source: Script) -> None:
        plan, channel, focus = self._plan, self._reporter.channel, self._job.focus
        observer = self._pacer if focus is None else PlainObserver(plan, channel)
        runner = script.Runner(plan, channel, observer, self._finish)
        if focus is not None:
            runner.focus_on(focus, self._take_over_from_script)
        self._begin()
        runner.run(source)

    def _take_over_from_script(self, loader: Any) -> NoReturn:
        self._reporter.emit(Note("restart"))
        with self._reporting():
            loop = Loop(replace(self._job, focus=None), self._pacer, built_in_test=False)
            loop.run([sources.Loader(loader, loader)])
        self._finish()

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        this = self._reporter
        try:
            yield
            return
        except UsageError as error:
            this.emit(Note("refusal", str(error)))
        except CallbackFailed:
            pass
        except BaseException as error:
            # torch's handler raises for each worker that dies, wherever we happen to be.
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            workers.report_deaths()
            workers.report_bad_exits()
            phase = Phase.SAMPLER if self._came_from_sampler(error) else Phase(this.slot.phase)
            this.emit(Note("surfaced", this.failure(phase, error)))
            # While `error` keeps the workers alive, for the supervisor to look at.
            self._leave()
        self._leave()

    def _came_from_sampler(self, error: BaseException) -> bool:
        """For an error in `iter(sampler)`, which is raised before any index is drawn."""
        loader = self._pacer.current.loader if self._pacer.current else None
        samplers = [loader.sampler, loader.batch_sampler] if loader is not None else []
        owners = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
        return any(owner is each for owner in owners for each in samplers if each is not None)

    def _finish(self) -> NoReturn:
        self._reporter.slot.enter(Phase.CALLBACK)
        if not isinstance(self._job.source, Script):
            # Those that the source registered, such as the removal of a temporary folder.
            atexit._run_exitfuncs()
        self._reporter.emit(Note("finished", True))
        self._leave()

    def _leave(self) -> NoReturn:
        self._reporter.slot.enter(Phase.DONE)
        flush_streams()
        os._exit(0)
