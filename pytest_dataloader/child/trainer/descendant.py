"""The entry point of a new interpreter that a script, or a watched command, has started.

The start-up hook calls `begin` as soon as the process has imported torch. This sets the cell's
conditions, and leaves the rest to a `ScriptHooks`.
"""

from __future__ import annotations

import functools
import multiprocessing
import pickle
import random
import sys
from collections.abc import Mapping
from typing import Any, cast

from pytest_dataloader.child.follow.hooks import ScriptHooks
from pytest_dataloader.child.taps import cuda, install, reporter
from pytest_dataloader.compat import resource_tracker
from pytest_dataloader.model import changes
from pytest_dataloader.objects import generators
from pytest_dataloader.protocol import descendants
from pytest_dataloader.protocol.job import Job
from pytest_dataloader.protocol.programs import Untapped
from pytest_dataloader.protocol.setup import TrainerSetup


@changes.condition(
    "A new interpreter that a script starts gets the cell's start method, the test's import path, "
    "and a seed and a hash seed of its own, so that its runs repeat.",
    test="test_world_size_runs_a_module_through_torchrun",
)
def begin(folder: str, seed: int | None, unseeded: Mapping[str, Any]) -> None:
    job, setup = cast(tuple[Job, TrainerSetup], descendants.news_in(folder))
    if setup.process.plan.only_watches:
        install.let_go_on_failure(folder)
        script_hooks: ScriptHooks = setup.process.plan.program.load_runner()(setup)
    else:
        if seed is not None:
            _seed(seed, unseeded)
        script_hooks = _hooks_in_a_cell(job, setup)
    script_hooks.install()
    script_hooks.hear_of_the_end()


def _hooks_in_a_cell(job: Job, setup: TrainerSetup) -> ScriptHooks:
    # A command that is only watched would pay for these imports in each of its processes.
    from pytest_dataloader.child.trainer import conditions, repairs
    from pytest_dataloader.child.trainer.referee import PlainTrainer
    from pytest_dataloader.child.trainer.trainer import Trainer

    plan = setup.process.plan
    # A child of `multiprocessing` has been told its start method by now.
    conditions.set_default_start(plan, multiprocessing.get_start_method(allow_none=True))
    resource_tracker.copy_messages(setup.process.folder, set(), lambda name: None)
    if isinstance(plan.program, Untapped):
        return ScriptHooks(setup, functools.partial(PlainTrainer, job))
    # The model may go to the GPU before the first loader is built.
    cuda.watch(plan.settings.cuda, setup.process.has_gpu, reporter.note_simulation)
    if plan.forced_start:
        repairs.name_locks(plan)
    return ScriptHooks(setup, functools.partial(Trainer, job))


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
