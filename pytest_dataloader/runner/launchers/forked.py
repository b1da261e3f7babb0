"""Starts a trainer that is a fork of the controller, and so sees fixtures and monkeypatches."""

from __future__ import annotations

import functools

from pytest_dataloader.child.trainer import forked
from pytest_dataloader.objects import import_effects
from pytest_dataloader.protocol.container import Container
from pytest_dataloader.protocol.job import Job
from pytest_dataloader.protocol.plan import Plan
from pytest_dataloader.protocol.setup import TrainerSetup
from pytest_dataloader.runner import baseline
from pytest_dataloader.runner.launchers.base import Entry, Launcher
from pytest_dataloader.system import openmp, processes


class ForkLauncher(Launcher):
    kind = "fork"

    def _container(self, plan: Plan) -> Container:
        if not plan.memory_limit:
            return Container()
        # The last run's reaper has a share of this process's pages until it is collected.
        processes.collect()
        return Container.around_this_process(plan.settings.world_size)

    def _entry(self, job: Job, setup: TrainerSetup, deadline: float | None) -> Entry:
        inheritance = forked.Inheritance(
            pytest_filters=baseline.pytest_filters,
            settled_start=baseline.settled_start(),
            import_effects=import_effects.candidates(),
            openmp_is_released=openmp.release_pools(),
        )
        return functools.partial(forked.main, job, setup, inheritance)
