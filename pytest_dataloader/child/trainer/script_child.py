"""The entry point of a new interpreter that a script, or a watched command, has started.

The start-up hook calls `begin` as soon as the process has imported torch. This sets the cell's
conditions, and leaves the rest to a `Follower`.
"""

from __future__ import annotations

import functools
import multiprocessing
import pickle
import random
import sys
from collections.abc import Mapping
from typing import Any, cast

from pytest_dataloader.child.taps import cuda, reporter
from pytest_dataloader.child.trainer.script_follower import Follower
from pytest_dataloader.child.trainer.watched import WatchedTrainer
from pytest_dataloader.compat import resource_tracker
from pytest_dataloader.objects import generators
from pytest_dataloader.protocol import descendants
from pytest_dataloader.protocol.job import Job
from pytest_dataloader.protocol.programs import Untapped
from pytest_dataloader.protocol.setup import TrainerSetup


def begin(folder: str, seed: int | None, unseeded: Mapping[str, Any]) -> None:
    job, setup = cast(tuple[Job, TrainerSetup], descendants.news_in(folder))
    if setup.process.plan.only_watches:
        follower = Follower(setup, WatchedTrainer)
    else:
        if seed is not None:
            _seed(seed, unseeded)
        follower = _follower_in_a_cell(job, setup)
    follower.install()
    follower.hear_of_the_end()


def _follower_in_a_cell(job: Job, setup: TrainerSetup) -> Follower:
    # A command that is only watched would pay for these imports in each of its processes.
    from pytest_dataloader.child.trainer import conditions, repairs
    from pytest_dataloader.child.trainer.referee import PlainTrainer
    from pytest_dataloader.child.trainer.trainer import Trainer

    plan = setup.process.plan
    # A child of `multiprocessing` has been told its start method by now.
    conditions.set_default_start(plan, multiprocessing.get_start_method(allow_none=True))
    resource_tracker.copy_messages(setup.process.folder, set(), lambda name: None)
    if isinstance(plan.program, Untapped):
        return Follower(setup, functools.partial(PlainTrainer, job))
    # The model may go to the GPU before the first loader is built.
    cuda.watch(plan.settings.cuda, setup.process.has_gpu, reporter.note_simulation)
    if plan.forced_start:
        repairs.name_locks(plan)
    return Follower(setup, functools.partial(Trainer, job))


def _seed(seed: int, unseeded: Mapping[str, Any]) -> None:
    """A generator that the script has seeded before it imported torch keeps its state."""
    accessors = {"random": (random.getstate, random.setstate)}
    if numpy_random := sys.modules.get("numpy.random"):
        accessors["numpy.random"] = numpy_random.get_state, numpy_random.set_state
    states = {name: read() for name, (read, _) in accessors.items()}
    generators.seed_globals(seed)
    for name, (_, write) in accessors.items():
        if name in unseeded and pickle.dumps(states[name]) != pickle.dumps(unseeded[name]):
            write(states[name])
