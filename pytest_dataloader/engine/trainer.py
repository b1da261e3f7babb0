"""The trainer process: plays the training script for one run."""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing.spawn
import os
import pickle
import signal
import traceback
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from ..model.errors import UsageError
from ..model.events import Note, Phase
from ..model.plan import Job, Script
from ..shm import emulated
from . import crew, descriptors, generators, internals, isolation, probe, script, sources, warm
from .imports import make_importable
from .loop import CallbackFailed, Loop
from .memory import Container
from .output import flush_streams
from .pacing import Pacer
from .worker import join_run


@dataclass(frozen=True)
class Brief:
    """What the trainer is told besides the job."""

    ticket: probe.Ticket
    container: Container
    #: The socket to the warm template.
    door: int | None = None


def run_forked(job: Job, brief: Brief) -> NoReturn:
    isolation.shed_test_process()
    if brief.ticket.gpu and internals.cuda_is_lost_to_fork():
        brief = replace(brief, ticket=replace(brief.ticket, gpu=False))
    _Trainer(job, brief).run()


def run_fresh(path: str) -> NoReturn:
    """The entry of a trainer that is a new interpreter."""
    with open(path, "rb") as file:
        brief, preparation, data = pickle.load(file)
    make_importable(brief.ticket.modules)
    multiprocessing.spawn.prepare(preparation)
    _Trainer(pickle.loads(data), brief).run()


class _Trainer:
    def __init__(self, job: Job, brief: Brief) -> None:
        self._job, self._plan = job, brief.ticket.plan
        folder = brief.ticket.folder
        isolation.settle_warnings()
        isolation.reset_multiprocessing(folder, self._plan.cell.start)
        crew.skip_main_module()
        if self._plan.backend == "emulated":
            emulated.begin(folder)
        if brief.door is not None:
            warm.use_door(brief.door, private_mount=self._plan.backend == "tmpfs")
        join_run(brief.ticket)
        self._probe = probe.current()
        self._probe.slot.worker = -1
        self._pacer = Pacer(brief.container)
        if limit := self._plan.settings.open_files:
            # All but the standard streams, and the one that the listing itself takes.
            self._probe.emit(Note("inherited_files", len(descriptors.open_now()) - 4))
            isolation.limit_open_files(limit)

    def run(self) -> NoReturn:
        job, this = self._job, self._probe
        this.slot.enter(Phase.SOURCE)
        with self._reporting():
            if job.prepare:
                job.prepare()
            generators.seed_globals(self._plan.settings.seed)
            this.note_memory_baseline()
            if isinstance(job.source, Script):
                script.Runner(job.source, self._pacer, self._finish, self._take_over).run()
            else:
                self._drive(*sources.build(job))
        self._finish()

    def _drive(self, outer: Any, inner: Any) -> None:
        job = self._job
        if not sources.is_function(job.source) and not isinstance(job.source, Script):
            self._probe.roots = {"dataset": inner.dataset}
            isolation.own_shared_tensors(self._probe.roots)
        if job.adapt:
            outer, inner = job.adapt(outer, inner)
        if job.visit:
            self._probe.emit(Note("answer", job.visit(outer, inner)))
        else:
            Loop(job, self._pacer, outer, inner).run()

    def _take_over(self, loader: Any) -> NoReturn:
        with self._reporting():
            self._drive(loader, loader)
        self._finish()

    @contextlib.contextmanager
    def _reporting(self) -> Any:
        this = self._probe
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
            if (last := self._pacer.current) and last.variant.crew:
                last.variant.crew.report_deaths()
            phase = Phase.SAMPLER if self._came_from_sampler(error) else Phase(this.slot.phase)
            this.emit(Note("surfaced", this.failure(phase, error)))
            # While `error` keeps the workers alive, for the supervisor to look at.
            self._leave()
        self._leave()

    def _came_from_sampler(self, error: BaseException) -> bool:
        """For an error in `iter(sampler)`, which is raised before any index is drawn."""
        loader = self._pacer.current.variant.loader if self._pacer.current else None
        samplers = [loader.sampler, loader.batch_sampler] if loader is not None else []
        owners = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
        return any(owner is each for owner in owners for each in samplers if each is not None)

    def _finish(self) -> NoReturn:
        self._probe.slot.enter(Phase.CALLBACK)
        if not isinstance(self._job.source, Script) and not self._plan.fresh:
            # Those that the source registered, such as the removal of a temporary folder.
            atexit._run_exitfuncs()
        self._probe.emit(Note("finished", True))
        self._leave()

    def _leave(self) -> NoReturn:
        self._probe.slot.enter(Phase.DONE)
        flush_streams()
        os._exit(0)
