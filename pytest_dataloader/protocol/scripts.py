"""Reads a script's name and options, for the command and the fixture alike."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable

from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.settings import DECLARED
from pytest_dataloader.protocol.job import Script


def script_from(
    name: str | os.PathLike[str], args: Iterable[object], is_module: bool, nproc_per_node: object
) -> Script:
    name, ranks = os.fspath(name), None
    if nproc_per_node is not None:
        try:
            ranks = DECLARED["world_size"](nproc_per_node)
        except ValueError as error:
            raise UsageError(f"nproc_per_node: {nproc_per_node!r:.80} {error}") from None
    path = name if is_module else os.path.abspath(_python_command(name) or name)
    return Script(path, tuple(map(str, args)), is_module=is_module, nproc_per_node=ranks)


def _python_command(name: str) -> str | None:
    """A launcher such as `torchrun` or `accelerate` is itself a script, and lies on the PATH."""
    if os.path.isfile(name) or os.sep in name or not (path := shutil.which(name)):
        return None
    with open(path, "rb") as file:
        # pip puts the interpreter on the second line if its path is long.
        head = file.read(1024).splitlines()[:2]
    if not (head and head[0].startswith(b"#!") and b"python" in b"".join(head)):
        raise UsageError(
            f"{name} is not a Python script. Name the script itself, as in: script train.py"
        )
    return path
