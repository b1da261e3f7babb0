"""Tells a write that we denied from a fault of the script's own. Runs in the controller.

The kernel does not say what it has denied, so the script's error is read for it. An error counts as
our doing only if it names a path which the fence covers, and which the user could have written.
"""

from __future__ import annotations

import copy
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.features.script.confinement import BEYOND_AN_OVERLAY, Confinement
from pytest_dataloader.model.places import ErrorInfo, Frame
from pytest_dataloader.objects.exceptions import DENIED
from pytest_dataloader.protocol.scripts import ScriptCut, Stop, WriteDenied

#: A text in quotes, or a word. The GNU tools use typographic quotes.
_PATH = re.compile(r"""['"\u2018](.+?)['"\u2019]|([^\s'"\u2018:,()\[\]]+)""")
#: A command begins its complaint with its own name, as in "/bin/sh: 1: cannot create".
_PROGRAM = re.compile(r"^\S+: (?=.*:)")
#: These hold what was read, and are compared with other runs' as they are.
_DATA_FIELDS = ("plan", "batches", "samples", "request", "indices")


@dataclass(frozen=True)
class Denial:
    #: The real path. None if the write was one that only an overlay cannot take.
    path: str | None
    frames: tuple[Frame, ...]


def find(trace: Trace, confinement: Confinement, last_lines: str) -> Denial | None:
    """`last_lines` is the end of the run's standard error, where a command tells why it failed."""
    in_loading = [failure.error for rank in trace.group for failure in rank.failures]
    surfaced = [rank.surfaced.error for rank in trace.group if rank.surfaced]
    for error in [*in_loading, *surfaced]:
        for link in error.chain():
            if confinement.overlaid and BEYOND_AN_OVERLAY.search(link.message):
                return Denial(None, error.frames)
            if path := _denied_path(link, confinement):
                return Denial(path, error.frames)
    if surfaced and not in_loading:
        if path := _denied_path(ErrorInfo("", last_lines), confinement):
            return Denial(path, surfaced[0].frames)
    return None


def _denied_path(error: ErrorInfo, confinement: Confinement) -> str | None:
    folder = os.getcwd() if confinement.overlaid else confinement.layer + os.getcwd()
    named = (os.path.realpath(os.path.join(folder, each)) for each in _paths_in(error.message))
    paths = (path for path in (*named, *error.paths) if confinement.denies(path))
    # What seems to lie in the root folder is more often the end of a path, as in `out + "/x.db"`.
    return min(filter(_user_may_write, paths), key=lambda path: path.count("/") == 1, default=None)


def _paths_in(message: str) -> Iterator[str]:
    for line in filter(DENIED.search, message.replace("\0", "").splitlines()):
        for quoted, bare in _PATH.findall(_PROGRAM.sub("", line)):
            yield quoted or bare


def _user_may_write(path: str) -> bool:
    if os.path.exists(path):
        return os.access(path, os.R_OK | os.W_OK)
    return os.access(os.path.dirname(path), os.W_OK | os.X_OK)


def end_as_a_cut(trace: Trace, frames: tuple[Frame, ...], deed: str) -> None:
    """Makes the run one that we stopped. If it had given no batch, nothing was checked."""
    if not any(rank.delivered for rank in trace.group):
        trace.refusal = (
            f"before its first batch the script would {deed}. Let it write below its working "
            "folder, or set writes=keep"
        )
        return
    for rank in trace.group:
        rank.failures, rank.crashed, rank.stuck = [], [], []
        rank.surfaced = rank.stalled_for = None
        rank.finished = True
        rank.add(ScriptCut())
    trace.add(Stop.at(frames, deed))
    trace.add(WriteDenied())
    trace.caveats.append(f"the script was stopped where it would {deed}; writes=keep lets it")


def with_real_paths(value: Any, layer: str) -> Any:
    """A trace, or a part of one, with the shadow's path taken out of its frames and messages."""
    if isinstance(value, str):
        return value.replace(layer, "")
    if isinstance(value, Frame):
        return value._replace(file=with_real_paths(value.file, layer))
    if type(value) in (list, tuple):
        return type(value)(with_real_paths(item, layer) for item in value)
    if type(value) is dict:
        return {key: with_real_paths(item, layer) for key, item in value.items()}
    if is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for name in (each.name for each in fields(value) if each.name not in _DATA_FIELDS):
            object.__setattr__(value, name, with_real_paths(getattr(value, name), layer))
    return value
