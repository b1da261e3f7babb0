"""Follows a script through one of its processes, and into every fork of that.

The script's first trainer makes a `ScriptHooks`, and so does `descendant.py` in each new
interpreter that imports torch. Most such processes are launchers or helpers, so one becomes a
trainer, with a channel and taps, only when it meets a loader, joins a process group or fails.

A trainer whose script we have cut or stopped never exits, and waits for the reaper. Its exit would
fail the other ranks' collectives, and its launcher would go on with a half-trained model.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NoReturn, Protocol

import torch.distributed

from pytest_dataloader.child.follow.iterations import Runner
from pytest_dataloader.compat import child_processes, loader_hooks, patches
from pytest_dataloader.model import changes
from pytest_dataloader.objects.loaders import builders
from pytest_dataloader.protocol import descendants
from pytest_dataloader.protocol.channel import TRAINER, Channel
from pytest_dataloader.protocol.descendants import FIRST, LINEAGE, RUN, Member, ScriptChannel
from pytest_dataloader.protocol.progress import Finished, Phase
from pytest_dataloader.protocol.scripts import FailedAt, Stays
from pytest_dataloader.protocol.setup import TrainerSetup
from pytest_dataloader.system import environment, processes
from pytest_dataloader.system.streams import flush_streams

#: An interpreter takes a while to exit, and rank 0 serves the group's store for that long.
_PARTING_SECONDS = 2.0
_POLL_SECONDS = 0.02


class Course(Protocol):
    """What meets a trainer's loaders: a script's `Runner`, or the watcher of a command."""

    channel: Channel
    has_interfered: bool

    def note_built(self, loader: Any, /) -> None: ...
    def stop_if_cut_by(self, error: BaseException) -> None: ...


class Host(Protocol):
    """A trainer, with taps or without."""

    def runner(self, script_hooks: ScriptHooks) -> Course: ...
    def become_rank(self, rank: int, size: int) -> None: ...
    def report(self, error: BaseException) -> None: ...


@changes.tap(
    "Two variables lead a script's processes to a start-up hook. Each then tells of its process "
    "group, of its own end and of its children's.",
    test="test_helpers_that_a_script_ends_or_forgives_are_no_finding",
    blind_spot="A process that loses the variables is not seen. A caveat counts the ranks that "
    "were.",
)
class ScriptHooks:
    def __init__(self, setup: TrainerSetup, new_host: Callable[[TrainerSetup], Host]) -> None:
        self._setup, self._new_host = setup, new_host
        self._folder = setup.process.folder
        self._hooks = contextlib.ExitStack()
        #: The process that the fields below are about. A fork has its parent's until it joins.
        self._pid: int | None = None
        self._host: Host
        self._runner: Course
        self._member: Member
        #: The error with which this process is on its way out.
        self._exit: SystemExit | None = None
        self._children = 0

    def install(self) -> None:
        for hook in (builders.noting_builders(self._note_built), *self._loader_hooks()):
            self._hooks.enter_context(hook)
        self._hear_of_groups()
        child_processes.on_bad_exit(functools.partial(descendants.note_exit, self._folder))
        if not self._setup.process.plan.only_watches:
            child_processes.around_start(self._numbering)
        child_processes.around_run(self._run_child)

    def _loader_hooks(self) -> Iterator[contextlib.AbstractContextManager[None]]:
        yield loader_hooks.hooked("__iter__", self._pass_to(Runner.iterate))
        yield loader_hooks.hooked("__len__", self._pass_to(Runner.length))
        # StatefulDataLoader.state_dict() starts the workers through this.
        yield loader_hooks.hooked("_get_iterator", self._pass_to(Runner.start_workers))
        yield loader_hooks.hooked_foreign("__iter__", self._pass_to(Runner.iterate_foreign))

    def remove_loader_hooks(self) -> None:
        self._hooks.close()

    def become_trainer(self, host: Host) -> Any:
        """Makes this process a trainer, and returns the host's runner."""
        self._pid, self._host, self._exit = os.getpid(), host, None
        self._runner = host.runner(self)
        self._member = Member(time.monotonic(), name=_name())
        self._channel.emit(self._member)
        return self._runner

    @property
    def _channel(self) -> ScriptChannel:
        channel = self._runner.channel
        assert isinstance(channel, ScriptChannel)
        return channel

    def _join(self) -> bool:
        """False in a loader's worker, whose variable is empty, and wherever a dataset is read."""
        if self._pid == os.getpid():
            return True
        if os.environ.get(RUN) != self._folder or builders.is_fetching():
            return False
        try:
            member = descendants.register(self._folder)
            plan = self._setup.process.plan.with_ranks(1)
            process = replace(self._setup.process, member=member, plan=plan)
            self.become_trainer(self._new_host(replace(self._setup, process=process)))
        except OSError:
            if self._setup.process.plan.only_watches:
                raise
            # The run is over, and this process has outlived it.
            return False
        return True

    def _note_built(self, loader: Any) -> None:
        if self._join():
            self._runner.note_built(loader)

    def _pass_to(self, method: Callable[..., Any]) -> loader_hooks.Around:
        def around(loader: Any, real: Callable[[], Any]) -> Any:
            return method(self._runner, loader, real) if self._join() else real()

        return around

    def _hear_of_groups(self) -> None:
        def joining(real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            result = real(*args, **kwargs)
            if self._join():
                self.note_training()
            return result

        patches.wrap(torch.distributed, "init_process_group", joining)

    def note_training(self) -> None:
        """Is called when this process has joined a group, and when it is about to load."""
        # The script has caught any exit that it began before.
        self._exit = None
        self._introduce(trains=True)

    def _introduce(self, trains: bool) -> None:
        before = self._member
        member = replace(before, trains=before.trains or trains)
        # It stays a rank when its group has been destroyed.
        if place := _place_in_group():
            local_size = _number_in("LOCAL_WORLD_SIZE")
            member = replace(member, rank=place[0], size=place[1], local_size=local_size)
        if member == before:
            return
        self._member = member
        self._channel.emit(member)
        if member.trains and member.size > 1:
            self._channel.slot(TRAINER).group_size = member.size
            self._host.become_rank(member.rank, member.size)

    @property
    def is_first(self) -> bool:
        return self._channel.rank == FIRST

    @contextlib.contextmanager
    def _numbering(self) -> Iterator[None]:
        if not os.environ.get(RUN):
            yield
            return
        self._children += 1
        with environment.changed(LINEAGE, f"{os.environ.get(LINEAGE, '')}.{self._children}"):
            yield

    def hear_of_the_end(self) -> None:
        """For a new interpreter, whose script no code of ours has called."""

        def exiting(real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
            try:
                real(*args, **kwargs)
            except SystemExit as leaving:
                # Hydra and others print an error and then exit, and that error is its context.
                has_error = leaving.__context__ is not None
                self._exit = self._remember_exit(leaving) if has_error else None
                raise

        def hear(event: str, args: tuple[Any, ...]) -> None:
            # This comes whatever `sys.excepthook` the script has set.
            if event == "sys.excepthook":
                patches.attempt(self._end, args[2])

        patches.wrap(sys, "exit", exiting)
        sys.addaudithook(hear)
        atexit.register(lambda: patches.attempt(self._end, self._exit))

    def _remember_exit(self, leaving: SystemExit) -> SystemExit:
        return leaving

    def _run_child(self, run: Callable[[], None]) -> None:
        try:
            run()
        except BaseException as error:
            # `mp.spawn` ends a child with sys.exit() while it handles that child's error.
            is_torchs = child_processes.index_in_torchs_spawn() is not None
            wrapped = error.__context__ if is_torchs and isinstance(error, SystemExit) else None
            self._end(wrapped or error)
            raise
        self._end(None)

    def _end(self, error: BaseException | None) -> None:
        """The script's code has ended in this process, which is not the first."""
        if isinstance(error, SystemExit) and not error.code:
            error = None
        is_registered = self._join() if error else self._pid == os.getpid()
        if not is_registered or self._channel.slot(TRAINER).phase == Phase.DONE:
            return
        if error:
            self._runner.stop_if_cut_by(error)
            self._introduce(trains=False)
            self._channel.emit(FailedAt(time.monotonic()))
            self._host.report(error)
        else:
            self._channel.emit(Finished())
        # A rank that has failed stays too, so that the monitor finds its workers as they were.
        has_failed = error and self._member.trains and not self._setup.process.plan.only_watches
        if self._runner.has_interfered or has_failed:
            child_processes.remove_error_file()
            self._stay()
        self._channel.slot(TRAINER).enter(Phase.DONE)

    def leave(self) -> NoReturn:
        """For a trainer that has said all that it will."""
        if self._runner.has_interfered and self._channel.others:
            self._stay()
        flush_streams()
        self._channel.slot(TRAINER).enter(Phase.DONE)
        deadline = time.monotonic() + _PARTING_SECONDS
        while self._channel.peers() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        os._exit(0)

    @changes.condition(
        "A script's process that was cut short does not exit, or its launcher would go on.",
        test="test_no_process_saves_a_model_that_was_cut_short",
        blind_spot="What the launcher does next is not run, and a caveat says that the run was "
        "cut short.",
    )
    def _stay(self) -> NoReturn:
        flush_streams()
        self._channel.emit(Stays())
        self._channel.slot(TRAINER).enter(Phase.DONE)
        processes.stop_hearing_of_children()
        try:
            # If the reaper is killed, the controller still removes the folder.
            while os.path.isdir(self._folder):
                time.sleep(10 * _POLL_SECONDS)
        finally:
            os._exit(0)


def _number_in(*variables: str) -> int | None:
    values = (os.environ.get(name, "") for name in variables)
    return next((int(value) for value in values if value.isdecimal()), None)


def _place_in_group() -> tuple[int, int] | None:
    """This process's rank, and the size of its group. It may load before it makes that."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    rank, size = child_processes.index_in_torchs_spawn(), _number_in("WORLD_SIZE")
    # Any other child of `multiprocessing` has merely inherited its parent's variables.
    if rank is None and not multiprocessing.parent_process():
        rank = _number_in("RANK", "LOCAL_RANK")
    return (rank, size) if rank is not None and size and rank < size else None


def _name() -> str:
    if (index := child_processes.index_in_torchs_spawn()) is not None:
        return f"process {index} of torch.multiprocessing"
    if multiprocessing.parent_process():
        return f"the process {multiprocessing.current_process().name}"
    return f"the process that runs {os.path.basename(sys.argv[0])}"
