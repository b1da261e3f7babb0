"""Meets each loader that one process of an unchanged training script iterates.

The trainer and the referee each make a `Runner` with their own `Observer`, and the follower's hooks
call it. Each loader's epoch is ended after `batches`, so that the script goes on to its validation.
Its model is then half trained, so after a cut the script is stopped before it changes a file.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, Protocol

from pytest_dataloader.child.trainer.budget import Account, Budget
from pytest_dataloader.child.trainer.script_loaders import Observer, Pass, ScriptLoaders, SeenLoader
from pytest_dataloader.child.trainer.write_guard import WriteGuard
from pytest_dataloader.model.settings import Settings
from pytest_dataloader.objects import builders, sources
from pytest_dataloader.objects.exceptions import current_stack
from pytest_dataloader.protocol.channel import Channel
from pytest_dataloader.protocol.descendants import RUN
from pytest_dataloader.protocol.job import Script, ScriptLimits
from pytest_dataloader.protocol.progress import Note
from pytest_dataloader.system import environment


class _EpochCut(StopIteration):
    """Ends an epoch after `batches`."""


class _Iterator:
    """Stands in for the loader's iterator, to pace the script and to end its epochs."""

    def __init__(
        self,
        real: Any,
        one_pass: Pass,
        seen: SeenLoader,
        account: Account,
        runner: Runner,
        limit: int | None,
    ) -> None:
        self._real, self._pass, self._seen = real, one_pass, seen
        self._account, self._runner, self._limit = account, runner, limit
        self._is_open, self._was_cut = True, False
        account.open_passes += 1

    def __iter__(self) -> _Iterator:
        return self

    def __len__(self) -> int:
        return self._runner.shortened(len(self._real))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __del__(self) -> None:
        if self._is_open:
            self._close()
            self._pass.drop()

    def _close(self) -> None:
        self._is_open = False
        self._account.open_passes -= 1

    def __next__(self) -> Any:
        if self._was_cut:
            raise _EpochCut
        if not self._is_open:
            return next(self._real)
        if self._pass.batches == self._limit:
            self._was_cut = True
            self._close()
            self._pass.end(cut_short=True)
            self._runner.note_cut()
            raise _EpochCut
        batch = self._take()
        self._runner.budget.count(self._account)
        if self._pass.batches == self._limit and self._runner.has_shortened:
            # A loop that trusts the length does not ask again.
            self._runner.note_cut()
        return batch

    def _take(self) -> Any:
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
        return batch


class Process(Protocol):
    """What a runner tells the follower of its process."""

    def note_training(self) -> None: ...
    def remove_loader_hooks(self) -> None: ...


class Runner:
    def __init__(
        self,
        script: Script,
        settings: Settings,
        channel: Channel,
        observer: Observer,
        process: Process,
        finish: Callable[[], NoReturn],
    ) -> None:
        self.channel, self._process = channel, process
        self._observer, self._finish = observer, finish
        self._limits = script.limits or ScriptLimits(settings.batches, settings.epochs)
        self.budget = Budget(self._limits)
        self.has_shortened = False
        #: The script has been cut, stopped or taken over, and so has not run as it would have.
        self.has_interfered = False
        self._loaders = ScriptLoaders(observer)
        self.note_built = self._loaders.note_built
        self._guard = WriteGuard(channel.folder, self._loaders.any_is_busy, self._stop)
        if self._limits.batches is not None:
            self._guard.wrap_save()
        self._wanted: int | str | None = None

    def hand_over(self, wanted: int | str, take_over: Callable[[Any], NoReturn]) -> None:
        """Stops the script where it would iterate the loader of this number or key."""
        self._wanted, self._take_over = wanted, take_over

    def run(self, start: Callable[[], None]) -> None:
        """In the script's first process."""
        try:
            start()
        except SystemExit as leaving:
            if leaving.code not in (0, None):
                raise
        except Exception as error:
            self.stop_if_cut_by(error)
            raise
        finally:
            self._guard.turn_off()

    def stop_if_cut_by(self, error: BaseException) -> None:
        """Is called when this error has ended the script."""
        self._guard.turn_off()
        if isinstance(error, _EpochCut) or isinstance(error.__cause__, _EpochCut):
            self._stop("ask for more batches")

    def _is_scripts_own(self, loader: Any) -> bool:
        """A dataset that is being read may use a loader too."""
        return sources.is_loader(loader) and not builders.is_fetching()

    def _meet(self, loader: Any) -> SeenLoader | None:
        """None for a call that is to be let through."""
        if not self._is_scripts_own(loader):
            return None
        self._process.note_training()
        seen = self._loaders.meet(loader)
        return None if seen.is_busy else seen

    def length(self, loader: Any, real: Callable[[], int]) -> int:
        length = real()
        is_long = self._limits.batches is not None and length > self._limits.batches
        return self.shortened(length) if is_long and self._is_scripts_own(loader) else length

    def shortened(self, length: int) -> int:
        """Lightning validates after `len(loader)` batches, so it must be told of the cut."""
        batches = self._limits.batches
        if batches is None or length <= batches or not self._limits.shortens_lengths:
            return length
        if not self.has_shortened:
            self.has_shortened = True
            self.channel.emit(Note("shortened_lengths", True))
        return batches

    def _start(self, loader: Any, seen: SeenLoader, real: Callable[[], Any]) -> tuple[Pass, Any]:
        one_pass = self._observer.new_pass(loader, seen.number, seen.passes)
        seen.is_busy = True
        try:
            # Workers are no trainers, so the hook must do nothing in them or in what they start.
            with environment.changed(RUN, ""):
                return one_pass, one_pass.start(real)
        finally:
            seen.is_busy = False

    def start_workers(self, loader: Any, real: Callable[[], Any]) -> Any:
        """For workers that start before the script iterates the loader."""
        if not (seen := self._meet(loader)):
            return real()
        one_pass, iterator = self._start(loader, seen, real)
        one_pass.drop()
        return iterator

    def iterate(self, loader: Any, real: Callable[[], Any]) -> Any:
        if builders.is_being_built(loader):
            return self.start_workers(loader, real)
        if not (seen := self._meet(loader)):
            return real()
        if self._wanted in (seen.number, seen.key):
            self.has_interfered = True
            self._process.remove_loader_hooks()
            self._guard.turn_off()
            self._take_over(loader)
        place = current_stack()
        if place not in seen.accounts:
            seen.accounts[place] = self.budget.new_account()
        account = seen.accounts[place]
        if not self.budget.may_begin(account):
            self._stop("begin another epoch")
        one_pass, iterator = self._start(loader, seen, real)
        seen.passes += 1
        # An epoch that ends by itself just there is not cut short.
        is_whole = sources.length_of(loader) == self._limits.batches
        limit = None if is_whole else self._limits.batches
        return _Iterator(iterator, one_pass, seen, account, self, limit)

    def note_cut(self) -> None:
        self.has_interfered = True
        self.channel.emit(Note("script_was_cut", True))
        self._guard.turn_on()

    def _stop(self, deed: str) -> NoReturn:
        """Not by an exception: a `finally` in the script would save a half-trained model."""
        self.has_interfered = True
        self._guard.turn_off()
        self.channel.emit(Note("script_was_cut", True))
        for place in self._loaders.unread():
            caveat = (
                f"the loader built at {place} was not reached: the script was stopped where it "
                f"would {deed}"
            )
            self.channel.emit(Note("caveats", caveat))
        self._finish()
