"""Imports the function that a command names. Only the trainer does, as a training script would."""

from __future__ import annotations

import ast
import functools
import importlib
import inspect
import os
import pathlib
import pkgutil
import re
import traceback
from dataclasses import replace
from typing import Any

from pytest_dataloader.model.errors import UsageError, suggest
from pytest_dataloader.model.origins import origin_of
from pytest_dataloader.model.redaction import remember
from pytest_dataloader.objects.loaders import sources
from pytest_dataloader.protocol.job import Job, Target

_MOST_SUGGESTED = 30
_WORDS = {"true": True, "false": False, "none": None, "null": None}
_TRUTHS = {"yes": True, "on": True, "1": True, "no": False, "off": False, "0": False}


def resolved(job: Job) -> Job:
    """The job with its targets in hand. A job that has none is returned as it is."""
    targets = {name: _find(each) for name, each in vars(job).items() if isinstance(each, Target)}
    if not targets:
        return job
    if "source" in targets:
        remember(f"{name}={typed}" for name, typed in job.source.arguments.items())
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
        name: converted_argument(name, typed, signature.parameters.get(name))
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


# The text of an `--arg name=value` becomes the value that the function expects.
#
# The parameter's annotation says what that is, or else its default. So `split=2017` stays a text
# for `split: str`. With neither, a Python literal is read as one, and anything else is a text.


def converted_argument(name: str, typed: str, parameter: inspect.Parameter | None) -> Any:
    if typed.startswith("~"):
        # A shell does not expand it after `name=`.
        typed = os.path.expanduser(typed)
    kinds, literal = _expected_kinds(parameter), _literal(typed)
    if literal is None and "None" in kinds:
        return None
    kinds -= {"None"}
    if "str" in kinds and kinds <= {"str", "Path"}:
        return literal if isinstance(literal, str) else typed
    if kinds == {"Path"}:
        return pathlib.Path(literal if isinstance(literal, str) else typed)
    if kinds == {"bool"}:
        literal = _TRUTHS.get(typed.lower(), literal)
        if type(literal) is not bool:
            raise UsageError(f"--arg {name}: write true or false, not {typed!r}")
    elif kinds and kinds <= {"int", "float"}:
        if typed.isdecimal():
            return int(typed)
        if type(literal) not in (int, float):
            raise UsageError(f"--arg {name}: write a number, not {typed!r}")
    return literal


def _literal(typed: str) -> Any:
    if typed.lower() in _WORDS:
        return _WORDS[typed.lower()]
    try:
        return ast.literal_eval(typed)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return typed


def _expected_kinds(parameter: inspect.Parameter | None) -> set[str]:
    """The names of the types. An annotation is read as text, since it may be only that."""
    if parameter is None:
        return set()
    annotation, default = parameter.annotation, parameter.default
    if annotation is not parameter.empty:
        written = annotation.__name__ if type(annotation) is type else str(annotation)
    elif default is not parameter.empty:
        written = type(default).__name__
    else:
        return set()
    names = {word.rpartition(".")[2] for word in re.findall(r"[\w.]+", written)}
    if default is None or "Optional" in names or "NoneType" in names:
        names.add("None")
    names -= {"Optional", "Union", "NoneType"}
    return {"Path" if "Path" in each else each for each in names}
