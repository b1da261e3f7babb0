"""Reads the function that a command's argument names. Only the trainer imports it."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.protocol.job import Job, Surroundings, Target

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


def job_for(target: str) -> Job:
    name, _, attribute = target.rpartition(":")
    if not (name and attribute):
        raise UsageError(f"{target!r} names no function; write {_FORMS}")
    sys.path.insert(0, os.getcwd())
    files = {}
    if name.endswith(".py"):
        if not (file := Path(name).resolve()).is_file():
            raise UsageError(f"there is no file {name!r}")
        name = _module_name(file)
        files[name] = str(file)
    return Job(Target(name, attribute), surroundings=Surroundings(module_files=files))
