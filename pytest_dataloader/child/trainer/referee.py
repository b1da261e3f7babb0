"""The referee: a trainer that runs the plain training loop in a new interpreter, with no taps.

Its verdict is torch's own, so it is the check on everything else in this package. It sets the
cell's conditions, tells the supervisor of each batch, and reports the error that the loop sees.
Its workers are torch's, with nothing of ours in them.
"""

from __future__ import annotations

import collections
import functools
import itertools
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from pytest_dataloader.child.follow import iterations
from pytest_dataloader.child.follow.hooks import ScriptHooks
from pytest_dataloader.child.taps.unfinished import Killer
from pytest_dataloader.child.trainer import conditions, group, targets
from pytest_dataloader.child.trainer.quiet import QuietStep
from pytest_dataloader.compat import loader_hooks, process_state, resource_tracker
from pytest_dataloader.model import changes
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.objects import generators
from pytest_dataloader.objects.exceptions import describe
from pytest_dataloader.objects.loaders import builders, sources, unpacking
from pytest_dataloader.protocol.channel import TRAINER, Channel
from pytest_dataloader.protocol.descendants import FIRST, ScriptChannel
from pytest_dataloader.protocol.faults import Failure, Surfaced
from pytest_dataloader.protocol.job import Job, Script
from pytest_dataloader.protocol.plan import Plan
from pytest_dataloader.protocol.progress import Finished, PassDone, Phase, Received, Refused
from pytest_dataloader.protocol.setup import TrainerSetup
from pytest_dataloader.system import descriptors
from pytest_dataloader.system.streams import flush_streams


class PlainPass:
    def __init__(self, plan: Plan, channel: Channel, number: int, epoch: int) -> None:
        self._limit, self._channel, self._slot = plan.shm_limit, channel, channel.slot(TRAINER)
        self._number, self._epoch = number, epoch
        self.batches = 0
        self._step = QuietStep(self._slot, self._limit or 0)
        # A script's ranks are kept in step by its own collectives.
        self._keeps_step = not isinstance(channel, ScriptChannel)
        self._patience = plan.settings.stall / 2

    def start(self, iterate: Callable[[], Any]) -> Any:
        self._slot.warmed = False
        self._slot.enter(Phase.LOOP)
        iterator = iterate()
        self._slot.enter(Phase.CALLBACK)
        return iterator

    def next(self, iterator: Any) -> Any:
        self._slot.enter(Phase.LOOP)
        asked_at = time.monotonic()
        batch = next(iterator)
        if self.batches:
            self._step.note_wait(time.monotonic() - asked_at)
        self.batches += 1
        self._channel.emit(Received(self._number))
        self._slot.warmed = True
        self._slot.enter(Phase.CALLBACK)
        return batch

    def hold(self) -> None:
        """The slow step. With no taps, the prefetch counts as full when the workers fall quiet."""
        if not self._limit:
            return
        self._step.hold(self.batches)
        self._keeps_step = self._keeps_step and group.keep_step(self._channel, self._patience)

    def end(self, cut_short: bool) -> None:
        self._channel.emit(PassDone(self._number, self._epoch, self.batches, cut_short))
        self._slot.enter(Phase.CALLBACK)

    def drop(self) -> None:
        """There is nothing to let go of."""


class PlainObserver:
    """Gives a script's loaders the cell's options, and watches nothing."""

    def __init__(self, plan: Plan, channel: Channel) -> None:
        self._plan, self._channel = plan, channel

    def prepare(self, loader: Any, number: int, key: str) -> None:
        conditions.vary(loader, self._plan, default_workers=0)

    def forget(self, number: int) -> None:
        """Nothing was kept."""

    def new_pass(self, loader: Any, number: int, epoch: int) -> PlainPass:
        return PlainPass(self._plan, self._channel, number, epoch)


@changes.condition(
    "The referee gives the cell's workers to a loader that its source iterates, too.",
    test="test_the_referee_agrees",
)
class PlainTrainer:
    def __init__(self, job: Job, setup: TrainerSetup) -> None:
        self._job, self._setup, self._plan = job, setup, setup.process.plan
        self._channel = setup.process.open_channel()
        self._script_hooks: ScriptHooks | None = None
        if setup.process.member != FIRST:
            process_state.keep_sockets_in(self._channel.folder)
            if limit := self._plan.settings.open_files:
                descriptors.set_limit(limit, descriptors.open_now())
            slot = self._channel.claim(TRAINER)
            slot.pid, slot.worker = os.getpid(), -1
            slot.enter(Phase.SOURCE)

    def run(self) -> NoReturn:
        plan, channel, slot = self._plan, self._channel, self._channel.slot(TRAINER)
        process_state.keep_sockets_in(channel.folder)
        resource_tracker.copy_messages(
            channel.folder, resource_tracker.blocks_now(), lambda name: None
        )
        if plan.settings.open_files:
            descriptors.set_limit(plan.settings.open_files)
        slot.enter(Phase.SOURCE)
        try:
            if self._job.script:
                generators.seed_globals(plan.settings.seed)
                self._run_script(self._job.script)
            else:
                self._train()
        except UsageError as error:
            channel.emit(Refused(str(error)))
            self._leave()
        except BaseException as error:
            self.report(error)
            self._leave()
        if not self._job.script:
            process_state.run_programs_exit_handlers()
        self._finish()

    def _run_script(self, source: Script) -> None:
        script_hooks = ScriptHooks(self._setup, functools.partial(PlainTrainer, self._job))
        runner = script_hooks.become_trainer(self)
        script_hooks.install()
        runner.run(lambda: source.start(self._job, self._setup))

    def runner(self, script_hooks: ScriptHooks) -> iterations.Runner:
        self._script_hooks = script_hooks
        source, settings = self._job.source, self._plan.settings
        observer = PlainObserver(self._plan, self._channel)
        return iterations.Runner(
            source, settings, self._channel, observer, script_hooks, self._finish
        )

    def become_rank(self, rank: int, size: int) -> None:
        """Nothing here depends on the rank."""

    def report(self, error: BaseException) -> None:
        phase = Phase(self._channel.slot(TRAINER).phase)
        self._channel.emit(Surfaced(Failure(phase, describe(error))))

    def _train(self) -> None:
        Killer(self._channel, self._plan, reaper=os.getppid()).guard_termination()
        for stage in self._stages():
            self._run_stage(stage)

    def _stages(self) -> Iterator[list[sources.Loader]]:
        group.join(self._setup)
        job, plan = targets.resolved(self._job), self._plan
        generators.seed_globals(plan.settings.seed)

        started: list[Any] = []

        def vary_early(loader: Any, iterate: Callable[[], Any]) -> Any:
            if sources.is_loader(loader) and builders.starts_early(loader):
                conditions.vary(loader, plan, default_workers=2)
                started[:] = [loader]
            return iterate()

        stages = unpacking.stages(job, plan.settings, started)
        while True:
            self._channel.slot(TRAINER).enter(Phase.SOURCE)
            with loader_hooks.hooked("__iter__", vary_early):
                stage = next(stages, None)
            started.clear()
            if not stage:
                return
            yield stage

    def _run_stage(self, stage: list[sources.Loader]) -> None:
        for loader in stage:
            own = () if "dataset" in loader.holder else (loader.inner,)
            for each in (*own, *loader.held.values()):
                conditions.vary(each, self._plan, default_workers=2)
        held: list[collections.deque[Any]] = [collections.deque() for _ in stage]
        for epoch in range(self._plan.settings.epochs):
            turns = [
                self._epoch(loader.outer, epoch, batches)
                for loader, batches in zip(stage, held, strict=True)
            ]
            for _ in itertools.zip_longest(*turns):
                pass

    def _epoch(self, loader: Any, epoch: int, held: collections.deque[Any]) -> Iterator[None]:
        """Pauses after its start and after each batch, for the other loaders of the stage."""
        job, settings = self._job, self._plan.settings
        if job.before_epoch:
            job.before_epoch(loader, epoch)
        one_pass = PlainPass(self._plan, self._channel, 0, epoch)
        iterator = one_pass.start(lambda: iter(loader))
        yield
        while one_pass.batches != settings.batches:
            try:
                held.append(one_pass.next(iterator))
            except StopIteration:
                break
            if job.step:
                job.step(held[-1])
            one_pass.hold()
            if len(held) == settings.held:
                held.popleft()
            yield

    def _finish(self) -> NoReturn:
        self._channel.emit(Finished())
        self._leave()

    def _leave(self) -> NoReturn:
        if self._script_hooks:
            self._script_hooks.leave()
        self._channel.slot(TRAINER).enter(Phase.DONE)
        flush_streams()
        group.stay(self._channel)
        os._exit(0)
