"""Imports the function that a command names. Only the trainer does, as a training script would."""

from __future__ import annotations

import importlib
import pkgutil
import traceback
from dataclasses import replace

from pytest_dataloader.model.errors import UsageError, suggest
from pytest_dataloader.model.origins import origin_of
from pytest_dataloader.objects import sources
from pytest_dataloader.protocol.job import Job, Target

_MOST_SUGGESTED = 30


def resolved(job: Job) -> Job:
    """The job with its target in hand. Any other job is returned as it is."""
    target = job.source
    if not isinstance(target, Target):
        return job
    _import(target.module)
    try:
        source = pkgutil.resolve_name(f"{target.module}:{target.attribute}")
    except AttributeError as error:
        public = [name for name in dir(error.obj) if not name.startswith("_")]
        advice = suggest(str(error.name), public[:_MOST_SUGGESTED])
        raise UsageError(f"{target.module} has no {error.name!r}; {advice}") from None
    except ValueError:
        raise UsageError(f"{target.attribute!r} is not the name of a function") from None
    job = replace(job, source=source)
    sources.check_job(job)
    return job


def _import(module: str) -> None:
    try:
        importlib.import_module(module)
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        users = [frame for frame in frames if origin_of(frame.filename) == "user"]
        where = f" at {users[-1].filename}:{users[-1].lineno}" if users else ""
        message = f"importing {module} raised {type(error).__name__}{where}: {error}"
        raise UsageError(message) from None
