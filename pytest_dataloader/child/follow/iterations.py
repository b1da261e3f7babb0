"""Meets each loader that one process of an unchanged training script iterates.

The trainer and the referee each make a `Runner` with their own `Observer`, and `ScriptHooks`
calls it. Each loader's epoch is ended after `batches`, so that the script goes on to its
validation. Its model is then half trained, so after a cut the script is stopped before it can send
anything.
"""

from __future__ import annotations

import os
import socket
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol

from pytest_dataloader.child.follow.loaders import (
    Account,
    Budget,
    Observer,
    ScriptLoaders,
    ScriptPass,
    SeenLoader,
)
from pytest_dataloader.compat.loader_hooks import IteratorStandIn
from pytest_dataloader.model import changes
from pytest_dataloader.model.places import Frame
from pytest_dataloader.model.settings import Settings
from pytest_dataloader.objects.exceptions import current_stack, describe
from pytest_dataloader.objects.loaders import builders, foreign, sources
from pytest_dataloader.protocol import scripts
from pytest_dataloader.protocol.channel import Channel
from pytest_dataloader.protocol.descendants import RUN
from pytest_dataloader.protocol.job import Script, ScriptLimits
from pytest_dataloader.protocol.scripts import LengthShortened, ScriptCut
from pytest_dataloader.system import environment


class _EpochCut(StopIteration):
    """Ends an epoch after `batches`."""


class _Iterator(IteratorStandIn):
    """Stands in for the loader's iterator, to pace the script and to end its epochs."""

    def __init__(
        self,
        real: Any,
        one_pass: ScriptPass,
        seen: SeenLoader,
        account: Account,
        runner: Runner,
        limit: int | None,
    ) -> None:
        self._real, self._pass, self._seen = real, one_pass, seen
        self._account, self._runner, self._limit = account, runner, limit
        self._is_open, self._was_cut = True, False
        account.open_passes += 1

    def __len__(self) -> int:
        return self._runner.shortened(len(self._real))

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


@changes.condition(
    "A script whose epoch was cut short must not upload its half-trained model.",
    test="test_nothing_is_sent_after_a_cut",
)
class _SendGuard:
    """Once it is on, calls `stop` before the script runs a command or opens a connection."""

    def __init__(self, is_loading: Callable[[], bool], stop: Callable[[str], None]) -> None:
        self._is_loading, self._stop = is_loading, stop
        self._pid = os.getpid()
        self._is_on = self._is_listening = False

    def turn_on(self) -> None:
        self._is_on = True
        if not self._is_listening:
            # An audit hook cannot be removed, and slows every import, so it is added late.
            self._is_listening = True
            sys.addaudithook(self._hear)

    def turn_off(self) -> None:
        self._is_on = False

    def _hear(self, event: str, args: tuple[Any, ...]) -> None:
        if event in ("os.system", "os.exec", "os.posix_spawn", "subprocess.Popen"):
            deed = "run a command"
        elif event == "socket.connect" and args[0].family != getattr(socket, "AF_UNIX", None):
            deed = "open a connection"
        else:
            return
        if not self._is_on or os.getpid() != self._pid:
            return
        # An import may look for a library with a command, and a dataset may download its samples.
        importing = any(frame.file.startswith("<frozen importlib") for frame in current_stack())
        if not (importing or self._is_loading()):
            self._stop(deed)


class Process(Protocol):
    """What a runner tells the hooks of its process."""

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
        self._guard = _SendGuard(self._loaders.any_is_busy, self._stop)
        self._is_confined = settings.writes == "discard"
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
        frames = describe(error).frames
        if isinstance(error, _EpochCut) or isinstance(error.__cause__, _EpochCut):
            self._stop("ask for more batches", frames)
        # The controller may yet find that the error is a write which we denied.
        self.channel.emit(self._loaders.unreached(frames))

    def _is_scripts_own(self, loader: Any) -> bool:
        """A dataset that is being read may use a loader too."""
        return sources.is_loader(loader) and not builders.is_fetching()

    def _meet(self, loader: Any) -> SeenLoader | None:
        """None for a call that is to be let through."""
        if not self._is_scripts_own(loader):
            return None
        self._process.note_training()
        if self._is_confined:
            scripts.note_loading_began(self.channel)
        seen = self._loaders.meet(loader)
        return None if seen.is_busy else seen

    def length(self, loader: Any, real: Callable[[], int]) -> int:
        length = real()
        is_long = self._limits.batches is not None and length > self._limits.batches
        return self.shortened(length) if is_long and self._is_scripts_own(loader) else length

    @changes.condition(
        "`len(loader)` tells of that cut, since Lightning validates after so many batches.",
        test="test_a_loop_that_trusts_the_length_reaches_its_validation",
        blind_spot="A script that then raises is run again with the true lengths.",
    )
    def shortened(self, length: int) -> int:
        """Lightning validates after `len(loader)` batches, so it must be told of the cut."""
        batches = self._limits.batches
        if batches is None or length <= batches or not self._limits.shortens_lengths:
            return length
        if not self.has_shortened:
            self.has_shortened = True
            self.channel.emit(LengthShortened())
        return batches

    def _start(
        self, loader: Any, seen: SeenLoader, real: Callable[[], Any]
    ) -> tuple[ScriptPass, Any]:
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
            self._stop(scripts.ANOTHER_EPOCH)
        one_pass, iterator = self._start(loader, seen, real)
        seen.passes += 1
        # An epoch that ends by itself just there is not cut short.
        is_whole = sources.length_of(loader) == self._limits.batches
        limit = None if is_whole else self._limits.batches
        return _Iterator(iterator, one_pass, seen, account, self, limit)

    def iterate_foreign(self, loader: Any, real: Callable[[], Any]) -> Any:
        """Each epoch gets a proxy of its own, since one that was kept would keep the loader."""
        return real() if builders.is_fetching() else foreign.ThroughProxy(loader)

    def note_cut(self) -> None:
        self.has_interfered = True
        self.channel.emit(ScriptCut())
        self._guard.turn_on()

    def _stop(self, deed: str, frames: Sequence[Frame] = ()) -> NoReturn:
        """Not by an exception: a `finally` in the script would upload a half-trained model."""
        self.has_interfered = True
        self._guard.turn_off()
        frames = frames or current_stack()
        self.channel.emit(ScriptCut())
        self.channel.emit(scripts.Stop.at(frames, deed))
        self.channel.emit(self._loaders.unreached(frames))
        self._finish()
