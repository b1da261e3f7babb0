"""Reads the function that a command's argument names. Only the trainer imports it."""

from __future__ import annotations

import importlib
import os
import sys
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from pytest_dataloader import hookspecs
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.protocol.job import Job, Surroundings, Target
from pytest_dataloader.system.interpreter import make_importable

_FORMS = "package.module:function or file.py:function"


def _module_name(file: Path) -> str:
    """A file in a package gets its dotted name, so that its relative imports work."""
    parts, folder = [file.stem], file.parent
    while (folder / "__init__.py").exists() and folder != folder.parent:
        parts.insert(0, folder.name)
        folder = folder.parent
    sys.path.insert(0, str(folder))
    name = ".".join(part.replace(".", "_") for part in parts)
    return f"{name}_" if name in sys.modules or name in sys.stdlib_module_names else name


def job_for(args: Namespace) -> Job:
    sys.path.insert(0, os.getcwd())
    files: dict[str, str] = {}
    source = replace(_target(args.target, files), arguments=_arguments(args.arg))
    hooks = {
        name: _target(typed, files)
        for name in ("sample_id", "each_sample")
        if (typed := getattr(args, name, None)) is not None
    }
    job = Job(source, surroundings=Surroundings(module_files=files))
    return replace(job, sample_id=hooks.get("sample_id"), each_sample=hooks.get("each_sample"))


def load_plugin(typed: str) -> None:
    """Unlike a target, a plugin is imported in this process, where its checks run."""
    sys.path.insert(0, os.getcwd())
    files: dict[str, str] = {}
    name = _target(f"{typed}:hooks", files).module
    make_importable(files)
    try:
        plugin = importlib.import_module(name)
    except ImportError as error:
        raise UsageError(f"--plugin {typed}: {error}") from None
    if not any(hasattr(plugin, hook) for hook in hookspecs.NAMES):
        raise UsageError(f"--plugin {typed} has none of the hooks: {', '.join(hookspecs.NAMES)}")
    hookspecs.added.append(plugin)


def _target(typed: str, files: dict[str, str]) -> Target:
    """A module that is named by its file is added to `files`."""
    name, _, attribute = typed.rpartition(":")
    if not (name and attribute):
        raise UsageError(f"{typed!r} names no function; write {_FORMS}")
    if name.endswith(".py"):
        if not (file := Path(name).expanduser().resolve()).is_file():
            raise UsageError(f"there is no file {name!r}")
        name = _module_name(file)
        files[name] = str(file)
    return Target(name, attribute)


def _arguments(given: list[str]) -> dict[str, str]:
    """The values stay text here, since only the trainer sees what the function expects."""
    arguments: dict[str, str] = {}
    for each in given:
        name, equals, value = each.partition("=")
        name = name.strip().replace("-", "_")
        if not (equals and name.isidentifier()):
            raise UsageError(f"--arg {each!r}: write name=value, as in --arg split=train")
        if arguments.setdefault(name, value.strip()) != value.strip():
            raise UsageError(f"--arg {name} is given twice, with different values")
    return arguments
