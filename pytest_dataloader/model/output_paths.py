"""Turns an output setting, as it was typed, into a path that can be written.

The plugin and the commands call this before they run anything, so that a bad destination does not
cost the run. Nothing is created here.
"""

from __future__ import annotations

import itertools
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path

from pytest_dataloader.model.errors import UsageError

_OFF = ("false", "no", "off", "none")
#: What people type that is not meant as a name, and why. A leading `./` gets past those with `^`.
_MISTAKES = {
    r"^\s*$": "is empty. Give a path, or false for no output",
    r"^(true|yes|on|0|1)$": "is not a path. Say where to write, or false for no output",
    r"^-$": "is not a path. Standard output is /dev/stdout",
    r"^\[.*\]$|\n|\.(json|html?)[, ]": "is a list, but this output takes one path",
    r"^[\"'].*[\"']$": "has quotes that would become part of the name. Leave them out",
    r"[\x00-\x1f]": "has a control character",
}


def output_path(value: object, option: str, base: Path, *, folder: bool = False) -> Path | None:
    """The checked path, relative to `base`, or None if the output is off.

    `option` is the setting as the user spelled it. `folder` says that it names a folder.
    """
    if isinstance(value, list | tuple) and len(value) == 1:
        (value,) = value
    # This also covers Python's None, and TOML's false.
    if str(value).lower() in _OFF:
        return None
    try:
        path = base / _expanded(_name(value, folder))
    except ValueError as error:
        raise UsageError(f"{option}: {value!r:.80} {error}") from None
    try:
        obstacle = _obstacle(path, folder)
    except OSError as error:
        obstacle = f"the system says: {error.strerror}"
    if obstacle:
        raise UsageError(f"{option}: cannot write to {_shortened(path)}, since {obstacle}")
    return path


def refuse_overlap(files: Mapping[str, Path | None], folders: Mapping[str, Path | None]) -> None:
    """Refuses outputs that would overwrite each other. The keys are the options as spelled."""
    outputs = {**files, **folders}
    real = {option: Path(os.path.realpath(path)) for option, path in outputs.items() if path}
    for (option, path), (other, other_path) in itertools.permutations(real.items(), 2):
        if option not in files or str(path) == os.devnull:
            continue
        if path == other_path:
            raise UsageError(f"{option} and {other} both name {path}; give each its own path")
        if path in other_path.parents:
            raise UsageError(f"{option} writes the file {path}, which {other} needs as a folder")


def _name(value: object, folder: bool) -> str:
    name = str(value)
    for pattern, reason in _MISTAKES.items():
        if re.search(pattern, name, re.IGNORECASE):
            raise ValueError(reason)
    if isinstance(value, dict):
        raise ValueError("is a table, but this output takes one path")
    if not folder and name.endswith(("/", os.sep)):
        raise ValueError("names a folder, but this output is a file")
    # In `--dl-json test_data.py`, the option has swallowed the argument that follows it.
    if name.endswith(".py"):
        raise ValueError("names a Python file. Is the output's own path missing before it?")
    return name


def _expanded(name: str) -> str:
    """No shell expands `~` or a variable in an ini file, and most leave `--option=~` alone."""
    expanded = os.path.expanduser(os.path.expandvars(name))
    if expanded.startswith("~"):
        raise ValueError("names an unknown user's home folder. Your own is ~/")
    if unset := re.search(r"\$\{\w+\}|(?<![^/])\$[A-Za-z_]\w*", expanded):
        raise ValueError(f"uses {unset[0]}, which is not set")
    return expanded


def _obstacle(path: Path, folder: bool) -> str | None:
    if path.is_symlink() and not path.exists():
        path = Path(os.path.realpath(path))
    existing = next(each for each in [path, *path.parents] if os.path.lexists(each))
    if not existing.exists():
        return f"{existing} is a broken link"
    if existing.is_dir() != (folder or existing != path):
        return f"{existing} is {'a folder' if existing.is_dir() else 'a file'}"
    longest, longest_path = _longest_in(existing)
    if any(len(os.fsencode(name)) > longest for name in path.relative_to(existing).parts):
        return f"a name in it is too long; the most is {longest} bytes"
    if len(os.fsencode(path)) >= longest_path:
        return "the path is too long"
    changed = [existing]
    if existing.is_file() and not existing.is_symlink():
        # A file is replaced by a new one, which is made beside it.
        changed.append(existing.parent)
    for each in changed:
        if not os.access(each, os.W_OK):
            return f"there is no permission to write to {each}"
    return None


def _longest_in(folder: Path) -> tuple[int, int]:
    """The limits on a name and on a whole path."""
    if sys.platform == "win32":
        return 255, 32767
    return os.pathconf(folder, "PC_NAME_MAX"), os.pathconf(folder, "PC_PATH_MAX")


def _shortened(path: Path) -> str:
    text = str(path)
    return text if len(text) <= 200 else f"{text[:200]}..."
