"""A worker's life around torch's own loop: joining the run, `worker_init_fn`, and leaving."""

from __future__ import annotations

import gc
import multiprocessing
import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch.utils.data

from ..model.events import Note, Phase
from ..model.origins import origin_of
from . import fetching, probe
from .capture import current_stack
from .imports import make_importable


def join_run(ticket: probe.Ticket) -> None:
    if probe.attach(ticket):
        fetching.install()
        make_importable(ticket.modules)


def boot(ticket: probe.Ticket) -> None:
    """Runs first in a spawned worker, before the main module or the dataset is loaded."""
    # So far there are only modules, which the collector would walk several times at exit.
    gc.freeze()
    join_run(ticket)
    if ticket.in_script:
        _stop_unguarded_script()


def _stop_unguarded_script() -> None:
    real = torch.utils.data.DataLoader.__iter__

    def iterate(loader: Any) -> Any:
        this = probe.current()
        importing = getattr(multiprocessing.current_process(), "_inheriting", False)
        if importing and (loader.num_workers or this.plan.settings.workers):
            frames = [frame for frame in current_stack() if origin_of(frame.file) == "user"]
            this.emit(Note("unguarded", frames[0]))
            probe.exit_now(1)
        return real(loader)

    torch.utils.data.DataLoader.__iter__ = iterate


def _seed_without_stack() -> None:
    """torch's loop begins with `manual_seed`, which formats the stack for each kind of device.

    A fork's stack holds all of pytest's frames, and formatting reads each one's source file.
    """
    real_seed, real_format = torch.manual_seed, traceback.format_stack

    def once(seed: int) -> Any:
        torch.manual_seed, traceback.format_stack = real_seed, lambda *_, **__: []
        try:
            return real_seed(seed)
        finally:
            traceback.format_stack = real_format

    torch.manual_seed = once


def run(ticket: probe.Ticket, loop: Callable[[], None]) -> None:
    if ticket.plan.cell.start == "fork":
        join_run(ticket)
    this = probe.current()
    this.slot.enter(Phase.INIT)
    _seed_without_stack()
    try:
        loop()
    except SystemExit:
        raise
    except BaseException:
        # Already reported. Its traceback would only show our own frames.
        sys.exit(1)
    if this.plan.measure_memory:
        this.report_memory()
    this.slot.enter(Phase.DONE)


class ReportingInit:
    """The user's `worker_init_fn`, with its errors reported whole."""

    def __init__(self, function: Callable[[int], object]) -> None:
        self.function = function

    def __call__(self, worker_id: int) -> None:
        this = probe.current()
        this.catch_crashes()
        try:
            self.function(worker_id)
        except BaseException as error:
            this.report_cuda(None, ())
            this.report(Phase.INIT, error)
            raise
