"""Runs an unchanged training script as the trainer, and meets each loader that it iterates."""

from __future__ import annotations

import contextlib
import os
import runpy
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

from pytest_dataloader.child.trainer.budget import Account, Budget
from pytest_dataloader.child.trainer.write_guard import WriteGuard
from pytest_dataloader.compat import loader_hooks
from pytest_dataloader.objects import builders, sources
from pytest_dataloader.protocol.channel import Channel
from pytest_dataloader.protocol.job import Script
from pytest_dataloader.protocol.plan import Plan
from pytest_dataloader.protocol.progress import Note


class Pass(Protocol):
    """One iteration over a loader."""

    batches: int

    def start(self, iterate: Callable[[], Any]) -> Any: ...
    def next(self, iterator: Any) -> Any: ...
    def hold(self) -> None: ...
    def end(self, cut_short: bool) -> None: ...
    def drop(self) -> None: ...


class Observer(Protocol):
    """Sets a script's loaders up for the cell, with taps or without."""

    def prepare(self, loader: Any, number: int) -> None: ...
    def forget(self, number: int) -> None: ...
    def new_pass(self, loader: Any, number: int, epoch: int) -> Pass: ...


@dataclass
class _Seen:
    number: int
    account: Account
    passes: int = 0
    #: Its `__iter__` or `__next__` is running, so a hook that fires now is that of a base class.
    is_busy: bool = False


class _EpochCut(StopIteration):
    """Ends an epoch after `batches`."""


class _Iterator:
    """Stands in for the loader's iterator, to pace the script and to end its epochs."""

    def __init__(self, real: Any, this: Pass, seen: _Seen, runner: Runner) -> None:
        self._real, self._pass, self._seen, self._runner = real, this, seen, runner
        self._is_open, self._was_cut = True, False
        seen.account.open_passes += 1

    def __iter__(self) -> _Iterator:
        return self

    def __len__(self) -> int:
        return len(self._real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __del__(self) -> None:
        if self._is_open:
            self._close()
            self._pass.drop()

    def _close(self) -> None:
        self._is_open = False
        self._seen.account.open_passes -= 1

    def __next__(self) -> Any:
        if self._was_cut:
            raise _EpochCut
        if not self._is_open:
            return next(self._real)
        if self._pass.batches == self._runner.batches:
            self._was_cut = True
            self._close()
            self._pass.end(cut_short=True)
            self._runner.note_cut()
            raise _EpochCut
        self._seen.is_busy = True
        try:
            batch = self._pass.next(self._real)
            # The script still holds what it held before, so this is the worst moment of its loop.
            self._pass.hold()
        except StopIteration:
            self._close()
            self._pass.end(cut_short=False)
            raise
        finally:
            self._seen.is_busy = False
        self._runner.budget.count(self._seen.account)
        return batch


class Runner:
    def __init__(
        self, plan: Plan, channel: Channel, observer: Observer, finish: Callable[[], NoReturn]
    ) -> None:
        self.batches, self.budget = plan.settings.batches, Budget(plan.settings)
        self._channel, self._observer, self._finish = channel, observer, finish
        self._pid = os.getpid()
        self._hooks = contextlib.ExitStack()
        self._guard: WriteGuard | None = None
        self._focus: tuple[int, Callable[[Any], NoReturn]] | None = None
        # No loader is kept alive here, since its persistent workers would live on with it.
        self._seen: dict[int, _Seen] = {}
        self._count = 0
        self._built: list[weakref.ref[Any]] = []
        self._datasets_read: set[int] = set()
        self._inheritable: dict[object, Account] = {}

    def hand_over(self, number: int, take_over: Callable[[Any], NoReturn]) -> None:
        """Stops the script where it would iterate this loader, and hands the loader over."""
        self._focus = number, take_over

    def run(self, script: Script) -> None:
        hooks = self._hooks
        hooks.enter_context(builders.noting_builders(self._note_built))
        hooks.enter_context(loader_hooks.hooked("__iter__", self._iterate))
        # StatefulDataLoader.state_dict() starts the workers through this, before any iteration.
        hooks.enter_context(loader_hooks.hooked("_get_iterator", self._start_workers))
        path = os.path.abspath(script.path)
        sys.argv[:] = [path, *script.args]
        sys.path.insert(0, os.path.dirname(path))
        try:
            runpy.run_path(path, run_name="__main__")
        except SystemExit as leaving:
            if leaving.code not in (0, None):
                raise
        except Exception as error:
            if isinstance(error, _EpochCut) or isinstance(error.__cause__, _EpochCut):
                self._stop("ask for more batches")
            raise
        finally:
            self._stop_guarding()

    def _note_built(self, loader: Any) -> None:
        self._built = [each for each in self._built if each() is not None]
        self._built.append(weakref.ref(loader))

    def _meet(self, loader: Any) -> _Seen | None:
        """None for a call that is not the script's own."""
        if os.getpid() != self._pid or not sources.is_loader(loader) or builders.is_fetching():
            return None
        if id(loader) not in self._seen:
            # A script may build a new loader for each epoch, and each goes on where the last ended.
            lines = builders.building_stack(loader), type(loader.dataset)
            account = self._inheritable.pop(lines, None) or self._new_account()
            self._seen[id(loader)] = _Seen(self._count, account)
            weakref.finalize(loader, self._forget, id(loader), lines).atexit = False
            self._datasets_read.add(id(loader.dataset))
            self._count += 1
            self._observer.prepare(loader, self._count - 1)
        seen = self._seen[id(loader)]
        return None if seen.is_busy else seen

    def _new_account(self) -> Account:
        self.budget.accounts.append(Account())
        return self.budget.accounts[-1]

    def _forget(self, key: int, lines: object) -> None:
        seen = self._seen.pop(key)
        self._inheritable[lines] = seen.account
        self._observer.forget(seen.number)

    def _start(self, loader: Any, seen: _Seen, real: Callable[[], Any]) -> tuple[Pass, Any]:
        this = self._observer.new_pass(loader, seen.number, seen.passes)
        seen.is_busy = True
        try:
            return this, this.start(real)
        finally:
            seen.is_busy = False

    def _start_workers(self, loader: Any, real: Callable[[], Any]) -> Any:
        if not (seen := self._meet(loader)):
            return real()
        this, iterator = self._start(loader, seen, real)
        this.drop()
        return iterator

    def _iterate(self, loader: Any, real: Callable[[], Any]) -> Any:
        if builders.is_being_built(loader):
            return self._start_workers(loader, real)
        if not (seen := self._meet(loader)):
            return real()
        if self._focus and self._focus[0] == seen.number:
            self._hooks.close()
            self._stop_guarding()
            self._focus[1](loader)
        if not self.budget.may_begin(seen.account):
            self._stop("begin another epoch")
        this, iterator = self._start(loader, seen, real)
        seen.passes += 1
        return _Iterator(iterator, this, seen, self)

    def note_cut(self) -> None:
        self._guard = self._guard or WriteGuard(self._channel.folder, self._is_loading, self._stop)

    def _is_loading(self) -> bool:
        return any(seen.is_busy for seen in list(self._seen.values()))

    def _stop_guarding(self) -> None:
        if self._guard:
            self._guard.is_on = False

    def _stop(self, deed: str) -> NoReturn:
        """Not by an exception: a `finally` in the script would save a half-trained model."""
        self._stop_guarding()
        self._channel.emit(Note("stopped_early", True))
        for loader in (each() for each in self._built):
            if sources.is_loader(loader) and id(loader.dataset) not in self._datasets_read:  # type: ignore[union-attr]
                frame = builders.built_at(loader)
                where = f"{os.path.basename(frame.file)}:{frame.line}" if frame else "a library"
                caveat = (
                    f"the loader built at {where} was not reached: the script was stopped where "
                    f"it would {deed}"
                )
                self._channel.emit(Note("caveats", caveat))
        self._finish()
