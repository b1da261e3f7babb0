"""Imports the function that a command names. Only the trainer does, as a training script would."""

from __future__ import annotations

import functools
import importlib
import inspect
import pkgutil
import traceback
from dataclasses import replace
from typing import Any

from pytest_dataloader.child.trainer import factory_arguments
from pytest_dataloader.model.errors import UsageError, suggest
from pytest_dataloader.model.origins import origin_of
from pytest_dataloader.objects import sources
from pytest_dataloader.protocol.job import Job, Target

_MOST_SUGGESTED = 30


def resolved(job: Job) -> Job:
    """The job with its targets in hand. A job that has none is returned as it is."""
    targets = {name: _find(each) for name, each in vars(job).items() if isinstance(each, Target)}
    if not targets:
        return job
    if "source" in targets:
        targets["source"] = _with_arguments(targets["source"], job.source)
    job = replace(job, **targets)
    sources.check_job(job)
    return job


def _find(target: Target) -> Any:
    _import(target.module)
    try:
        found = pkgutil.resolve_name(f"{target.module}:{target.attribute}")
    except AttributeError as error:
        public = [name for name in dir(error.obj) if not name.startswith("_")]
        advice = suggest(str(error.name), public[:_MOST_SUGGESTED])
        raise UsageError(f"{target.module} has no {error.name!r}; {advice}") from None
    except ValueError:
        raise UsageError(f"{target.attribute!r} is not the name of a function") from None
    return found


def _with_arguments(function: Any, target: Target) -> Any:
    if not sources.is_function(function):
        if target.arguments:
            raise UsageError(f"--arg needs a function or a class; {target.attribute} is neither")
        return function
    try:
        signature = inspect.signature(function)
    except ValueError:  # It is a builtin with no signature.
        return functools.partial(function, **target.arguments)
    given = {
        name: factory_arguments.converted(name, typed, signature.parameters.get(name))
        for name, typed in target.arguments.items()
    }
    try:
        # The first call names a misspelt argument, where the second would name a missing one.
        signature.bind_partial(**given)
        signature.bind(**given)
    except TypeError as error:
        raise UsageError(
            f"{target.attribute}{signature} cannot be called: {error}. Give each argument as "
            "--arg NAME=VALUE"
        ) from None
    return functools.partial(function, **given) if given else function


def _import(module: str) -> None:
    try:
        importlib.import_module(module)
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        users = [frame for frame in frames if origin_of(frame.filename) == "user"]
        where = f" at {users[-1].filename}:{users[-1].lineno}" if users else ""
        message = f"importing {module} raised {type(error).__name__}{where}: {error}"
        raise UsageError(message) from None
