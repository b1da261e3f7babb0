"""Runs an unchanged training script as the trainer, and watches each loader that it iterates."""

from __future__ import annotations

import multiprocessing
import os
import runpy
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch.multiprocessing
from torch.utils.data import DataLoader

from ..model.events import Phase
from ..model.plan import Script
from . import pacing, probe
from .iteration import note_builders
from .variant import Variant


class _Iterator:
    """Stands in for torch's iterator, to pace the script and to stop it."""

    def __init__(self, this: pacing.Pass, runner: Runner) -> None:
        self._pass, self._runner, self._real = this, runner, this.iterator
        self._open = True

    def __iter__(self) -> _Iterator:
        return self

    def __len__(self) -> int:
        return len(self._real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __next__(self) -> Any:
        if not self._open:
            return next(self._real)
        if self._pass.batches:
            self._pass.hold()
        self._runner.stop_if_due(self._pass)
        try:
            return self._pass.next()
        except StopIteration:
            self._open = False
            self._pass.end(cut_short=False)
            raise


class Runner:
    def __init__(
        self,
        script: Script,
        pacer: pacing.Pacer,
        finish: Callable[[], NoReturn],
        take_over: Callable[[Any], NoReturn],
    ) -> None:
        """`take_over` is given the loader that `script.focus` names."""
        self._script, self._pacer, self._finish, self._take_over = script, pacer, finish, take_over
        self._probe = probe.current()
        self._variants: dict[int, Variant] = {}
        self._epochs: dict[int, int] = {}
        self._seen: list[Any] = []
        self._real_iter = DataLoader.__iter__

    def run(self) -> None:
        note_builders()
        DataLoader.__iter__ = lambda loader: self._iterate(loader)
        # The cell has chosen.
        for module in (multiprocessing, torch.multiprocessing):
            setattr(module, "set_start_method", lambda *args, **kwargs: None)  # noqa: B010
        path = os.path.abspath(self._script.path)
        sys.argv[:] = [path, *self._script.args]
        sys.path.insert(0, os.path.dirname(path))
        try:
            runpy.run_path(path, run_name="__main__")
        except SystemExit as leaving:
            if leaving.code not in (0, None):
                raise

    def _iterate(self, loader: Any) -> Any:
        loading = self._probe.slot.phase in (Phase.FETCH, Phase.COLLATE)
        if probe.current() is not self._probe or loading:
            return self._real_iter(loader)
        if not any(loader is seen for seen in self._seen):
            number = len(self._seen)
            self._seen.append(loader)
            if number == self._script.focus:
                DataLoader.__iter__ = self._real_iter
                self._take_over(loader)
        if self._script.focus is not None:
            return self._real_iter(loader)
        if id(loader) not in self._variants:
            self._variants[id(loader)] = Variant(loader, len(self._variants), default_workers=0)
        variant = self._variants[id(loader)]
        epoch = self._epochs[id(loader)] = self._epochs.get(id(loader), -1) + 1
        self._probe.emit(variant.info)
        this = pacing.Pass(self._pacer, variant, epoch)
        this.start(lambda: self._real_iter(loader))
        self._probe.slot.enter(Phase.CALLBACK)
        return _Iterator(this, self)

    def stop_if_due(self, this: pacing.Pass) -> None:
        settings = self._probe.plan.settings
        due = settings.batches and self._pacer.delivered >= settings.batches * settings.epochs
        if due:
            this.end(cut_short=True)
            # Not by an exception: a `finally` in the script would save a half-trained model.
            self._finish()
