"""Finds the function that a command's argument names."""

from __future__ import annotations

import importlib
import os
import sys
import traceback
from pathlib import Path
from typing import Any

from ..engine.imports import make_importable
from ..model.errors import UsageError, suggest
from ..model.origins import origin_of
from ..model.plan import Job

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
        make_importable(files)
    try:
        found: Any = importlib.import_module(name)
    except (Exception, SystemExit) as error:
        frames = [
            f for f in traceback.extract_tb(error.__traceback__) if origin_of(f.filename) == "user"
        ]
        where = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames[1:] else ""
        raise UsageError(
            f"importing {name} raised {type(error).__name__}{where}: {error}"
        ) from None
    for step in attribute.split("."):
        if not hasattr(found, step):
            public = [each for each in dir(found) if not each.startswith("_")]
            raise UsageError(f"{name} has no {step!r}; {suggest(step, public[:30])}")
        found = getattr(found, step)
    return Job(found, modules=files)
