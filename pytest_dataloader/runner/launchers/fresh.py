"""Starts a trainer that is a new interpreter, and sends it the job in a file."""

from __future__ import annotations

import contextlib
import functools
import glob
import multiprocessing.spawn
import os
import pickle
import random
import time
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from pytest_dataloader import hookspecs
from pytest_dataloader.child.trainer import fresh
from pytest_dataloader.compat import start_methods
from pytest_dataloader.objects import pickles
from pytest_dataloader.objects.exceptions import describe
from pytest_dataloader.objects.graph import is_tensor, walk
from pytest_dataloader.protocol.job import Job
from pytest_dataloader.protocol.setup import TrainerSetup
from pytest_dataloader.runner import gpu
from pytest_dataloader.runner.launchers.base import Entry, Launcher
from pytest_dataloader.runner.launchers.sweeping import swept_if_killed
from pytest_dataloader.system import processes

#: One for all of this process's fresh trainers, so that their runs can be compared.
HASH_SEED = random.SystemRandom().randrange(1, 2**31)
#: Pickling may take as long as `stall`, or this long if that is more.
_PICKLING_SECONDS = 15.0


class CannotStart(Exception):
    """The job cannot be given to a new interpreter. The message says why."""


class FreshLauncher(Launcher):
    kind = "fresh"

    def _entry(self, job: Job, setup: TrainerSetup, deadline: float | None) -> Entry:
        path = os.path.join(setup.process.folder, "job")
        write = functools.partial(write_job, path, job, setup)
        seconds = max(_PICKLING_SECONDS, setup.process.plan.settings.stall)
        if deadline:
            seconds = min(seconds, (deadline - time.monotonic()) / 2)
        # Pickling reads all of the user's data, so it may crash or hang just as loading did, and
        # is done in a fork. But a fork cannot read CUDA tensors.
        with swept_if_killed(glob.escape(setup.process.folder)):
            obstacle = write() if gpu.is_initialised() else processes.ask_a_fork(write, seconds)
        if obstacle is None:
            raise CannotStart("pickling it crashed or took too long")
        if obstacle:
            raise CannotStart(obstacle)
        return functools.partial(fresh.start_interpreter, path, setup, HASH_SEED)


def write_job(path: str, job: Job, setup: TrainerSetup) -> str:
    """Returns why the job cannot be pickled, or an empty string."""
    job = replace(job, surroundings=replace(job.surroundings, renamed_modules={}))
    try:
        users_part = pickles.dumps((job, _shared_tensors(job.source), _adapters()))
    except Exception as error:
        return f"it cannot be pickled ({describe(error)})".partition("\n")[0]
    with open(path, "wb") as file:
        pickle.dump((setup, _preparation(), users_part), file)
    return ""


def _adapters() -> list[SimpleNamespace]:
    """The plugins' hooks that the trainer calls. A new interpreter has loaded no conftest."""
    own = (
        {name: getattr(plugin, name) for name in hookspecs.IN_TRAINER if hasattr(plugin, name)}
        for plugin in hookspecs.added
    )
    return [SimpleNamespace(**hooks) for hooks in own if hooks]


def _preparation() -> dict[str, Any]:
    """What multiprocessing would tell a spawned process: the path, the folder, the main module."""
    with start_methods.left_unsettled():
        preparation = multiprocessing.spawn.get_preparation_data("MainProcess")
    del preparation["authkey"], preparation["start_method"]
    main_file = preparation.get("init_main_from_path")
    if main_file and not os.path.isfile(main_file):
        # The main module is a notebook, or was read from standard input.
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
