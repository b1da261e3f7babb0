"""Reads the log of the files that a script opened, which `child/verified/` writes."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pytest_dataloader.model.origins import from_here
from pytest_dataloader.repro.data.places import is_within


@dataclass
class Accesses:
    """Paths as they are on the user's disk. A file that the script wrote first is left out."""

    #: Each file that it tried to read, and whether by a way that starts in its working folder.
    read: dict[str, bool] = field(default_factory=dict)
    listed: dict[str, bool] = field(default_factory=dict)
    imported: list[str] = field(default_factory=list)
    written: set[str] = field(default_factory=set)


def accesses_in(log: Path, sandbox: str, working_folder: str) -> Accesses:
    """Within the sandbox, the script's working folder stands for `working_folder`."""
    accesses = Accesses()
    not_data = set()
    for deed, cwd, given in _entries(log):
        path = os.path.normpath(os.path.join(cwd, given))
        is_local = not os.path.isabs(given)
        if is_within(cwd, sandbox) and (is_local or is_within(path, sandbox)):
            path = os.path.normpath(os.path.join(working_folder, from_here(path, cwd)))
            is_local = True
        elif is_within(path, sandbox):
            continue
        if deed == "listed":
            accesses.listed[path] = is_local
        elif deed == "imported":
            accesses.imported.append(_source_of(path))
            # A traceback reads the source too.
            not_data.update([path, _source_of(path)])
        elif deed == "wrote":
            accesses.written.add(path)
            not_data.add(path)
        elif path not in not_data:
            accesses.read[path] = is_local
    return accesses


def _entries(log: Path) -> Iterator[tuple[str, str, str]]:
    fields = os.fsdecode(log.read_bytes()).split("\0")
    return zip(fields[0::3], fields[1::3], fields[2::3], strict=False)


def _source_of(path: str) -> str:
    try:
        return importlib.util.source_from_cache(path)
    except ValueError:
        return path
