"""Loads in the test process itself, so that a debugger can stop where an error is raised."""

from __future__ import annotations

import contextlib
import itertools
from types import TracebackType

from pytest_dataloader.compat import loader_hooks
from pytest_dataloader.model.settings import Settings
from pytest_dataloader.objects import generators
from pytest_dataloader.objects.loaders import unpacking
from pytest_dataloader.objects.loaders.foreign import Proxy
from pytest_dataloader.protocol.job import Job


def traceback_here(job: Job, settings: Settings) -> TracebackType | None:
    generators.seed_globals(settings.seed)
    try:
        for loader in itertools.chain.from_iterable(unpacking.stages(job, settings)):
            with contextlib.ExitStack() as for_now:
                for inner in (loader.inner, *loader.held.values()):
                    for_now.enter_context(loader_hooks.in_process_for_now(inner))
                if isinstance(loader.inner, Proxy):
                    for_now.callback(loader.inner.vary, loader.inner.workers, None)
                    loader.inner.vary(0, None)
                for epoch in range(settings.epochs):
                    if job.before_epoch:
                        job.before_epoch(loader.outer, epoch)
                    for _ in itertools.islice(loader.outer, settings.batches):
                        pass
    except (Exception, SystemExit) as error:
        return error.__traceback__
    return None
