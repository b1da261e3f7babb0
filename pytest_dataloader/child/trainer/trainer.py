"""The trainer's life: it joins the run, builds the source, runs the program, and leaves.

`forked.main` and `fresh.main` call it. It always leaves by `os._exit`, after it has told the
supervisor that it finished, what it refused, or what error reached the training loop. Any other
end counts as a crash.

A process that a script starts is already running its code. Its `ScriptHooks` makes a trainer for
it, and never calls `run`.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NoReturn

from pytest_dataloader import hookspecs
from pytest_dataloader.child.follow import iterations
from pytest_dataloader.child.follow.hooks import ScriptHooks
from pytest_dataloader.child.follow.loaders import Observer
from pytest_dataloader.child.taps.install import join_run
from pytest_dataloader.child.taps.reporter import current_reporter
from pytest_dataloader.child.taps.sample_hooks import SampleHooks
from pytest_dataloader.child.taps.unfinished import Killer
from pytest_dataloader.child.trainer import group, repairs, targets
from pytest_dataloader.child.trainer.callbacks import CallbackFailed
from pytest_dataloader.child.trainer.children import foreign_processes, worker_processes, workers
from pytest_dataloader.child.trainer.pacing import Pacer
from pytest_dataloader.child.trainer.referee import PlainObserver
from pytest_dataloader.child.trainer.script_pacing import ScriptObserver
from pytest_dataloader.compat import process_state, resource_tracker
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.platforms import CAN_FORK
from pytest_dataloader.objects import generators, open_files
from pytest_dataloader.objects.loaders import sources
from pytest_dataloader.protocol.descendants import FIRST, RUN
from pytest_dataloader.protocol.faults import Surfaced
from pytest_dataloader.protocol.job import Job, Script
from pytest_dataloader.protocol.progress import Finished, Phase, Refused, Restarted
from pytest_dataloader.protocol.setup import TrainerSetup
from pytest_dataloader.system import descriptors, environment, processes
from pytest_dataloader.system.shm import emulated
from pytest_dataloader.system.streams import flush_streams

if CAN_FORK:
    from pytest_dataloader.child.trainer.children import warm_spawn


class Trainer:
    def __init__(self, job: Job, setup: TrainerSetup) -> None:
        self._job, self._setup, self._plan = job, setup, setup.process.plan
        self._is_forked = setup.process.is_forked
        folder = setup.process.folder
        process_state.keep_sockets_in(folder)
        worker_processes.skip_main_module()
        # Any other is a process that a script has started, and that joins a run in progress.
        is_first = setup.process.member == FIRST
        if self._plan.backend == "emulated" and is_first:
            emulated.begin(folder)
        if CAN_FORK:
            warm_spawn.use_templates(setup.templates)
        join_run(setup.process)
        self._reporter = current_reporter()
        if is_first:
            resource_tracker.stand_in(folder, lambda text: current_reporter().caveat(text))
        else:
            workers.known.clear()
            self._reporter.slot.enter(Phase.SOURCE)
        self._script_hooks: ScriptHooks | None = None
        self._pacer = Pacer(setup.container)
        if limit := self._plan.settings.open_files:
            # An import takes a descriptor, and the source may hold all that are left.
            self._plan.program.load_runner()
            hookspecs.hooks()
            users = open_files.held_by(job.source)
            others = [each for each in descriptors.open_now() if each not in users]
            descriptors.set_limit(limit, others)

    def run(self) -> NoReturn:
        self._reporter.slot.enter(Phase.SOURCE)
        with self._reporting():
            if self._job.script:
                self._run_script(self._job.script)
            else:
                self._run_source()
        self._finish()

    def _begin(self) -> None:
        generators.seed_globals(group.seed_of(self._plan, self._setup.process.rank))
        self._reporter.note_memory_baseline()

    def _run_source(self) -> None:
        built_in_test = self._is_forked and sources.is_built(self._job.source)
        Killer(self._reporter.channel, self._plan, reaper=os.getppid()).guard_termination()
        group.join(self._setup)
        runner = self._plan.program.load_runner()
        runner.before_import()
        job = targets.resolved(self._job)
        if job.sample_id or job.each_sample:
            hooks = SampleHooks(job.sample_id, job.each_sample)
            self._reporter.setup = replace(self._reporter.setup, hooks=hooks)
        if self._is_forked:
            repairs.take_over_objects(job.source, built_in_test)
        program = runner(job, self._pacer, built_in_test)
        self._begin()
        program.run(program.build())

    def _run_script(self, source: Script) -> None:
        script_hooks = ScriptHooks(self._setup, functools.partial(Trainer, self._job))
        runner = script_hooks.become_trainer(self)
        script_hooks.install()
        self._begin()
        runner.run(lambda: source.start(self._job, self._setup))

    def runner(self, script_hooks: ScriptHooks) -> iterations.Runner:
        self._script_hooks = script_hooks
        source, channel = self._job.source, self._reporter.channel
        observer: Observer = ScriptObserver(self._pacer)
        if self._job.only_loader is not None:
            # The loaders before the wanted one are only got past, so they need no taps.
            observer = PlainObserver(self._plan, channel)
        runner = iterations.Runner(
            source, self._plan.settings, channel, observer, script_hooks, self._finish
        )
        wanted = self._job.only_loader if self._setup.process.member == FIRST else None
        if self._job.only_loader is not None and source.only_key:
            runner.hand_over(source.only_key, self._take_over_from_script)
        elif wanted is not None:
            runner.hand_over(wanted, self._take_over_from_script)
        return runner

    def become_rank(self, rank: int, size: int) -> None:
        reporter = self._reporter
        reporter.plan = self._plan.with_ranks(size)
        reporter.setup = replace(reporter.setup, plan=reporter.plan, rank=rank)

    def _take_over_from_script(self, loader: Any) -> NoReturn:
        self._reporter.emit(Restarted())
        with self._reporting(), environment.changed(RUN, ""):
            job = replace(self._job, only_loader=None)
            program = self._plan.program.load_runner()(job, self._pacer, built_in_test=False)
            program.run(iter([[sources.Loader(loader, loader)]]))
        self._finish()

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        """Ends the process at an error, once the supervisor has been told of it."""
        try:
            yield
        except UsageError as error:
            self._reporter.emit(Refused(str(error)))
            self._leave()
        except CallbackFailed:
            self._leave()
        except BaseException as error:
            self.report(error)
            # `error` keeps the workers alive until here, for the supervisor to look at.
            self._leave()

    def report(self, error: BaseException) -> None:
        processes.stop_hearing_of_children()
        workers.report_deaths()
        workers.report_bad_exits()
        if self._pacer.current:
            self._pacer.current.report_moved_files()
        if self._reporter.slot.phase == Phase.SOURCE and not self._job.script:
            foreign_processes.explain_failed_source(error)
        failure = self._reporter.failure(self._pacer.phase_of(error), error)
        self._reporter.emit(Surfaced(failure))

    def _finish(self) -> NoReturn:
        self._reporter.slot.enter(Phase.CALLBACK)
        if not self._job.script:
            # The source may have registered some, such as the removal of a temporary folder.
            process_state.run_programs_exit_handlers()
        self._reporter.emit(Finished())
        self._leave()

    def _leave(self) -> NoReturn:
        if self._script_hooks:
            self._script_hooks.leave()
        self._reporter.slot.enter(Phase.DONE)
        flush_streams()
        group.stay(self._reporter.channel)
        os._exit(0)
