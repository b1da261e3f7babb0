"""Sends a job to a trainer that is a new interpreter."""

from __future__ import annotations

import contextlib
import faulthandler
import multiprocessing.spawn
import os
import pickle
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NoReturn

from ..model.plan import Job
from . import cuda, family, pickles, trainer
from .imports import python_command


class CannotPickle(Exception):
    """The job cannot be sent."""


def entry(job: Job, brief: trainer.Brief, deadline: float | None) -> Callable[[], NoReturn]:
    """Writes the job to a file, and returns a function that turns a process into its trainer."""
    chosen = multiprocessing.get_start_method(allow_none=True)
    preparation = multiprocessing.spawn.get_preparation_data("trainer")
    # That call fixes the test process's start method, which is not ours to fix.
    multiprocessing.set_start_method(chosen, force=True)
    for key in ("authkey", "start_method"):
        preparation.pop(key, None)
    path = os.path.join(brief.ticket.folder, "job")

    def write() -> bool:
        with contextlib.suppress(Exception), open(path, "wb") as file:
            pickle.dump((brief, preparation, pickles.dumps(replace(job, prepare=None))), file)
            return True
        return False

    def enter() -> NoReturn:
        if brief.door is not None:
            os.set_inheritable(brief.door, True)
        code = f"import {trainer.__name__} as trainer; trainer.run_fresh(sys.argv[1])"
        os.execv(sys.executable, python_command(code, path))

    seconds = max(15.0, brief.ticket.plan.settings.stall)
    if deadline:
        seconds = min(seconds, (deadline - time.monotonic()) / 2)
    # A fork cannot read CUDA tensors.
    if not (write() if cuda.is_initialised() else _in_a_fork(write, seconds)):
        raise CannotPickle
    return enter


def _in_a_fork(work: Callable[[], bool], seconds: float) -> bool:
    """Pickling reads all of the user's data, so it may crash or hang just as loading did."""
    if (pid := family.fork()) == 0:
        worked = False
        try:
            family.die_with_parent()
            faulthandler.disable()
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.setitimer(signal.ITIMER_REAL, max(0.1, seconds))
            worked = work()
        finally:
            os._exit(not worked)
    try:
        return os.waitpid(pid, 0)[1] == 0
    except ChildProcessError:  # the test process ignores SIGCHLD, so the status is lost
        return False
    except BaseException:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        raise
