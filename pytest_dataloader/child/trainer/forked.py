"""The entry point of a trainer that is a fork of the test process.

The reaper's child calls `main`. Before any of the user's code runs, the repairs make this process
behave as the training script's own would.
"""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch

from pytest_dataloader.child.trainer import conditions, repairs
from pytest_dataloader.child.trainer.trainer import Trainer
from pytest_dataloader.compat import torch_internals
from pytest_dataloader.objects import import_effects
from pytest_dataloader.objects.import_effects import Effects
from pytest_dataloader.objects.loaders import sources
from pytest_dataloader.protocol.job import Job
from pytest_dataloader.protocol.setup import TrainerSetup
from pytest_dataloader.system import openmp


@dataclass(frozen=True)
class Inheritance:
    """What the controller found out about itself just before the fork."""

    pytest_filters: list[Any]
    settled_start: str | None
    #: The user's modules whose import changed the process.
    import_effects: dict[str, Effects]
    openmp_is_released: bool


def main(job: Job, setup: TrainerSetup, inheritance: Inheritance, rank: int) -> NoReturn:
    setup = setup.for_rank(rank)
    plan = setup.process.plan
    repairs.shed_test_process(inheritance.pytest_filters)
    repairs.rename_modules(job.surroundings.renamed_modules)
    chosen_on_import = _redo_import_effects(job, inheritance)
    conditions.set_default_start(plan, chosen_on_import or job.surroundings.chosen_start)
    repairs.name_locks(plan)
    if not inheritance.openmp_is_released:
        torch.set_num_threads(1)
    # Only objects that the test built get the pool back.
    pool_is_lost = openmp.was_used and not sources.is_built(job.source)
    process = replace(
        setup.process,
        is_forked=True,
        has_gpu=setup.process.has_gpu and not torch_internals.cuda_is_lost_to_fork(),
        lost_openmp=pool_is_lost or not inheritance.openmp_is_released,
    )
    container = setup.container.with_relative(os.getppid())
    Trainer(job, replace(setup, process=process, container=container)).run()


def _redo_import_effects(job: Job, inheritance: Inheritance) -> str | None:
    """Returns the start method that the source's modules chose."""
    chosen = None
    for module, effects in import_effects.behind(job.source, inheritance.import_effects):
        import_effects.set_filters_again(module, effects)
        if effects.chooses_start:
            chosen = inheritance.settled_start
    return chosen
