"""The one object through which the trainer, or a worker, tells the controller anything.

`attach` makes it when the process joins the run. A forked worker inherits its trainer's hooks, so
every hook asks `current_reporter()` at the time of the call, and keeps none of its own.
"""

from __future__ import annotations

import contextlib
import faulthandler
import os
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from pytest_dataloader.child.taps import cuda, sharing
from pytest_dataloader.child.taps.hidden_errors import HiddenErrors
from pytest_dataloader.compat import patches
from pytest_dataloader.model import changes
from pytest_dataloader.objects import holdings
from pytest_dataloader.objects.exceptions import describe
from pytest_dataloader.objects.graph import walk
from pytest_dataloader.objects.open_files import holder_of_most
from pytest_dataloader.objects.structure import shared_bytes, tensors_among
from pytest_dataloader.protocol import signals
from pytest_dataloader.protocol.channel import TRAINER, Channel
from pytest_dataloader.protocol.descendants import FIRST, note_exit
from pytest_dataloader.protocol.faults import CudaSimulated, CudaUse, Descriptors, Failure
from pytest_dataloader.protocol.progress import Caveat, Phase
from pytest_dataloader.protocol.setup import ProcessSetup
from pytest_dataloader.protocol.signals import DUMP_STACK, REPORT_MEMORY, TRACE_ERRORS
from pytest_dataloader.protocol.usage import Batch, Holding, MemoryUse, ShmFull
from pytest_dataloader.system import memory
from pytest_dataloader.system.descriptors import current_limit, kind_of, not_counted

#: The real `os._exit`, which `attach` replaces with one that leaves a stack behind.
exit_now = os._exit
#: The largest attributes that are named when memory runs out.
_MOST_HOLDINGS = 20
#: A failed call has already closed what it opened, so a process at its limit shows a little less.
_MARGIN = 10
_MOST_COUNTED = 2**16


@changes.tap(
    "A crash, an `os._exit` or a hang leaves its stack. Real-time signals ask for it, so that the "
    "user's handlers stay.",
    test="own_user_signal_handler",
)
class Reporter:
    def __init__(self, setup: ProcessSetup, channel: Channel) -> None:
        self.setup, self.plan, self.channel = setup, setup.plan, channel
        self.emit = channel.emit
        self.in_worker = setup.slot != TRAINER
        self.slot = channel.slot(setup.slot)
        if setup.member != FIRST and not self.in_worker:
            # The reaper does this for the trainers that it starts.
            channel.claim(TRAINER).worker = -1
        self.pid = self.slot.pid = os.getpid()
        self.sharing = sharing.Sharing(channel, self.plan, self._report_full)
        #: The user's objects that this process loads from, by name.
        self.roots: dict[str, Any] = {}
        #: In a worker: the latest pass's fetcher, which is kept until the worker's loop is over.
        self.fetcher: Any = None
        #: The record of the batch that was made last and is not yet queued.
        self.made: Batch | None = None
        #: The error in flight is a held loader's, and its host only passes it on.
        self.is_passing_error_on = False
        self._stack = os.open(channel.own_path(f"stack-{setup.slot}"), os.O_CREAT | os.O_WRONLY)
        os.ftruncate(self._stack, 0)
        self._baseline: int | None = None
        self._held_before: tuple[Holding, ...] = ()
        signals.answer_with_stack(DUMP_STACK, self._stack)
        self.hidden_errors = HiddenErrors(self.slot, self.emit)
        if not self.plan.only_watches:
            self.catch_crashes()
            self._answer_requests()

    def _answer_requests(self) -> None:
        try:
            if self.plan.memory_limit:
                signals.answer(REPORT_MEMORY, lambda: self.report_memory(explain=True))
            if TRACE_ERRORS:
                signals.answer_in_main_thread(TRACE_ERRORS, self.hidden_errors.on_signal)
        except ValueError:
            # A script's process may join in a thread that can set no handler. A signal with none
            # would kill it.
            for number in filter(None, (REPORT_MEMORY, TRACE_ERRORS)):
                signals.answer_with_stack(number, self._stack)

    @property
    def is_of_this_process(self) -> bool:
        """A fork has its parent's reporter, and none of its own."""
        return self.pid == os.getpid()

    @property
    def descriptors(self) -> list[int]:
        """Those that the plugin holds open in this process."""
        return [self._stack, *self.channel.descriptors(), *self.sharing.descriptors()]

    def close(self) -> None:
        self.sharing.close()
        os.close(self._stack)

    def catch_crashes(self) -> None:
        """Takes over from torch's handlers, which blame shared memory for every bus error."""
        if not self.plan.only_watches:
            faulthandler.disable()
        # A watched job keeps its own faulthandler. Ours calls torch's handler when it is done.
        if not faulthandler.is_enabled():
            faulthandler.enable(self._stack)

    def leave_stack(self) -> None:
        if self.slot.pid == os.getpid() and self.slot.phase != Phase.DONE:
            faulthandler.dump_traceback(self._stack, all_threads=False)

    def failure(self, phase: Phase, error: BaseException, **facts: Any) -> Failure:
        facts.setdefault("place", self.slot.place)
        facts["descriptors"] = census(self.roots)
        if self.plan.backend == "tmpfs":
            facts["shm_used"] = self.sharing.meter.used()
        return Failure(phase, describe(error), **facts)

    def report(self, phase: Phase, error: BaseException, **facts: Any) -> None:
        self.emit(self.failure(phase, error, **facts))

    def report_cuda(self, batch: Any, indices: tuple[Any, ...]) -> None:
        if self.in_worker and (watcher := cuda.watcher):
            on_gpu, frames = watcher.field_on_gpu(batch), watcher.first_use
            if on_gpu or (frames and self.setup.start == "fork"):
                self.emit(
                    CudaUse(self.slot.place, frames or (), on_gpu, indices, watcher.simulated)
                )

    def _report_full(self, asked: int, used: int) -> None:
        batch = getattr(self.sharing.thread, "batch", None)
        if batch:
            batch = replace(batch, shared=max(batch.shared + asked, shared_bytes(batch.tensors)))
        held = () if batch else tensors_among(walk(self.roots))
        self.emit(ShmFull(asked, used, sharing.NO_SPACE, batch, held))

    def note_memory_baseline(self) -> None:
        settings = self.plan.settings
        if self._baseline is None and (settings.worker_memory or settings.memory):
            self._held_before = holdings.holdings(self.roots)
            self._baseline = memory.read(os.getpid()).heap_private

    def note_holdings(self, roots: Mapping[str, Any]) -> None:
        """The trainer's baseline precedes the source, but what that has built is no cache."""
        if self.plan.settings.memory:
            known = {each.path for each in self._held_before}
            self._held_before += tuple(e for e in holdings.holdings(roots) if e.path not in known)

    def report_memory(self, *, explain: bool = False) -> None:
        """Also tells what holds the memory, if asked or if this worker has gained too much."""
        now = memory.read(os.getpid())
        gained = None if self._baseline is None else max(0, now.heap_private - self._baseline)
        limit = self.plan.settings.worker_memory
        over = bool(self.in_worker and limit and gained and gained > limit)
        held: tuple[Holding, ...] = ()
        if over or explain:
            held = holdings.holdings(self.roots, self._held_before)[:_MOST_HOLDINGS]
        self.emit(MemoryUse(self.slot.worker, now.uss, now.pss, gained, held))

    def caveat(self, text: str) -> None:
        self.emit(Caveat(text))


_current: Reporter | None = None


def current_reporter() -> Reporter:
    assert _current, "this process is not part of a run"
    return _current


def release_objects() -> None:
    if _current:
        _current.roots, _current.fetcher = {}, None


@changes.tap(
    "An uncaught error and an `os._exit` are reported before the process ends.",
    test="test_an_error_that_never_reaches_the_loop",
)
def attach(setup: ProcessSetup) -> bool:
    """Makes this process's reporter. True if the process is new, and has no hooks from a parent."""
    global _current
    inherited = _current
    has_channel = inherited and inherited.setup.member == setup.member
    _current = Reporter(
        setup, inherited.channel if inherited and has_channel else setup.open_channel()
    )
    if cuda.watcher and cuda.watcher.simulated and cuda.watcher.first_use and not inherited:
        note_simulation()
    cuda.watch(setup.plan.settings.cuda, setup.has_gpu, note_simulation)
    if setup.plan.only_watches and _current.in_worker:
        # Libraries set their own hook only if none is set, so a watched trainer is left without.
        patches.wrap(sys, "excepthook", _report_uncaught)
    if inherited:
        inherited.close()
        return False
    sharing.install(setup.plan, lambda: current_reporter().sharing)
    patches.wrap(os, "_exit", _exit_with_stack)
    if not setup.plan.only_watches:
        # A process that a script has started may have set its own before it joins.
        if setup.member == FIRST:
            sys.excepthook = sys.__excepthook__
        patches.wrap(sys, "excepthook", _report_uncaught)
    return True


def _exit_with_stack(real: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    reporter = current_reporter()
    reporter.leave_stack()
    status = args[0] if args else kwargs.get("status")
    if isinstance(status, int):
        # A parent that has called `os.fork` itself collects the code, and tells nobody of it.
        note_exit(reporter.setup.folder, os.getpid(), status & 0xFF)
    real(*args, **kwargs)


def note_simulation() -> None:
    """A process that a script has started tells of it later, if it joins the run."""
    if _current:
        _current.emit(CudaSimulated())


def _report_uncaught(show: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
    """Hears of errors in a spawned worker's start-up, and in multiprocessing's own threads."""
    reporter = current_reporter()
    with contextlib.suppress(Exception):
        booting = reporter.slot.phase == Phase.BOOT
        failure = reporter.failure(Phase.BOOT if booting else Phase.THREAD, args[1])
        if booting or failure.descriptors:
            reporter.emit(failure)
            if not reporter.plan.only_watches:
                return None
    return show(*args, **kwargs)


# Counts a process's descriptors by kind, when an error finds it near its limit.


def census(roots: Mapping[str, Any]) -> Descriptors | None:
    """The open files by kind, if the limit is at hand. Opens nothing to find out."""
    if (limit := current_limit()) is None:
        return None
    kinds: Counter[str] = Counter()
    by_folder: dict[str, list[str]] = {}
    spare = 0
    for descriptor in range(min(limit, _MOST_COUNTED)):
        if descriptor in not_counted:
            continue
        try:
            kind, target = kind_of(descriptor)
        except OSError:
            spare += 1
            if spare > max(_MARGIN, limit // 4):
                return None
            continue
        kinds[kind] += 1
        by_folder.setdefault(os.path.dirname(target), []).append(target)
    most = max((files for folder, files in by_folder.items() if folder), key=len, default=[])
    example = most[-1] if len(most) >= _MARGIN else None
    limit -= len(not_counted)
    if not kinds:
        return None
    return Descriptors(limit, dict(kinds.most_common()), example, holder_of_most(roots))
