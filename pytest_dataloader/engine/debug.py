"""Loads in the test process itself, so that a debugger can stop where an error is raised."""

from __future__ import annotations

import itertools
from types import TracebackType

from ..model.plan import Job
from ..model.settings import Settings
from . import generators, internals, sources


def traceback_here(job: Job, settings: Settings) -> TracebackType | None:
    generators.seed_globals(settings.seed)
    try:
        outer, inner = sources.build(job)
        own = dict(vars(inner))
        try:
            internals.set_options(inner, num_workers=0, timeout=0, persistent_workers=False)
            for epoch in range(settings.epochs):
                if job.before_epoch:
                    job.before_epoch(outer, epoch)
                for _ in itertools.islice(outer, settings.batches):
                    pass
        finally:
            internals.set_options(inner, **own)
    except (Exception, SystemExit) as error:
        return error.__traceback__
    return None
