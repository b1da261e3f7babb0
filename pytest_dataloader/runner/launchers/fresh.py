"""Sends a job to a trainer that is a new interpreter."""

from __future__ import annotations

import contextlib
import multiprocessing.context
import multiprocessing.spawn
import os
import pickle
import random
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

from pytest_dataloader.child.trainer import trainer
from pytest_dataloader.objects import pickles
from pytest_dataloader.objects.exceptions import describe
from pytest_dataloader.objects.graph import is_tensor, walk
from pytest_dataloader.protocol.job import Job
from pytest_dataloader.protocol.setup import TrainerSetup
from pytest_dataloader.runner import gpu
from pytest_dataloader.system import processes
from pytest_dataloader.system.interpreter import python_command

#: One for all of this process's fresh trainers, so that their runs can be compared.
_HASH_SEED = str(random.SystemRandom().randrange(1, 2**32))


class CannotStart(Exception):
    """The job cannot be given to a new interpreter. The message says why."""


def entry(job: Job, brief: TrainerSetup, deadline: float | None) -> Callable[[], NoReturn]:
    """Writes the job to a file, and returns a function that turns a process into its trainer."""
    path = os.path.join(brief.setup.folder, "job")
    preparation = _preparation()

    def write() -> str:
        try:
            data = pickles.dumps((replace(job, prepare=None), _shared_tensors(job.source)))
        except Exception as error:
            return f"it cannot be pickled ({describe(error)})".partition("\n")[0]
        with open(path, "wb") as file:
            pickle.dump((brief, preparation, job.chosen_start, data), file)
        return ""

    def enter() -> NoReturn:
        if brief.template_socket is not None:
            os.set_inheritable(brief.template_socket, True)
        if "PYTHONHASHSEED" not in os.environ:
            os.environ.update({"PYTHONHASHSEED": _HASH_SEED, setup.OWN_HASH_SEED: "1"})
        code = f"import {trainer.__name__} as trainer; trainer.run_fresh(sys.argv[1])"
        os.execv(sys.executable, python_command(code, path))

    seconds = max(15.0, brief.setup.plan.settings.stall)
    if deadline:
        seconds = min(seconds, (deadline - time.monotonic()) / 2)
    # Pickling reads all of the user's data, so it may crash or hang just as loading did. But a
    # fork cannot read CUDA tensors.
    obstacle = write() if gpu.is_initialised() else processes.ask_a_fork(write, seconds)
    if obstacle != "":
        raise CannotStart(obstacle or "pickling it crashed or took too long")
    return enter


def _preparation() -> dict[str, Any]:
    """What multiprocessing would tell a spawned process: the path, the folder, the main module."""
    holder: Any = multiprocessing.context._default_context
    chosen = holder._actual_context
    preparation = multiprocessing.spawn.get_preparation_data("MainProcess")
    # That call fixes the test process's start method, which is not ours to fix.
    holder._actual_context = chosen
    for key in ("authkey", "start_method"):
        preparation.pop(key, None)
    if not os.path.isfile(preparation.get("init_main_from_path", __file__)):
        del preparation["init_main_from_path"]
    return preparation


def _shared_tensors(source: Any) -> list[Any]:
    """A pickle holds only their values, so the trainer shares them again."""
    found = []
    for _, value in walk({"source": source}):
        with contextlib.suppress(NotImplementedError):
            if is_tensor(value) and not value.is_cuda and value.is_shared():
                found.append(value)
    return found
