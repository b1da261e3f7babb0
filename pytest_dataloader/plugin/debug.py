"""Loads in the test process itself, so that a debugger can stop where an error is raised."""

from __future__ import annotations

import itertools
from types import TracebackType

from pytest_dataloader.compat import loader_hooks
from pytest_dataloader.model.settings import Settings
from pytest_dataloader.objects import generators, unpacking
from pytest_dataloader.protocol.job import Job


def traceback_here(job: Job, settings: Settings) -> TracebackType | None:
    generators.seed_globals(settings.seed)
    try:
        for loader in itertools.chain.from_iterable(unpacking.stages(job)):
            with loader_hooks.in_process_for_now(loader.inner):
                for epoch in range(settings.epochs):
                    if job.before_epoch:
                        job.before_epoch(loader.outer, epoch)
                    for _ in itertools.islice(loader.outer, settings.batches):
                        pass
    except (Exception, SystemExit) as error:
        return error.__traceback__
    return None
