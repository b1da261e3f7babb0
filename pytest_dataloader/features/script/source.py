"""A checked script as a source: how its name is read, and how it is run.

The commands import this to read their arguments, so the runner is imported on use.
"""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from pytest_dataloader.features.script.confinement import Confinement
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.settings import DECLARED, Settings
from pytest_dataloader.protocol.job import Job, Script


@dataclass(frozen=True)
class CheckedScript(Script):
    #: What keeps it from changing the user's files. It is set anew for each run.
    confinement: Confinement | None = None

    def launched_as(self, settings: Settings) -> CheckedScript:
        """A script makes its own process group, so `world_size` means what torchrun does."""
        if self.is_module and not all(map(str.isidentifier, self.path.split("."))):
            raise UsageError(f"{self.path!r} is not a module's name, such as package.train")
        if not (self.is_module or os.path.isfile(self.path)):
            raise UsageError(f"there is no script at {self.path!r}")
        if (size := settings.world_size) == 1:
            return self
        if self.nproc_per_node not in (None, size):
            raise UsageError(
                f"nproc_per_node is {self.nproc_per_node} and world_size is {size}. For a script "
                "they mean the same: keep one"
            )
        return replace(self, nproc_per_node=size)

    def shared_by_runs(self, settings: Settings) -> contextlib.AbstractContextManager[object]:
        from pytest_dataloader.features.script import scratch

        return scratch.shared_by_runs(self, settings)

    def supervise(self, job: Job, plan: Any, launcher: Any, caller: Any) -> Any:
        from pytest_dataloader.features.script import run

        return run.supervise(job, plan, launcher, caller)

    def enter(self) -> None:
        if self.confinement:
            self.confinement.enter()

    def start(self, job: Job, setup: Any) -> None:
        from pytest_dataloader.features.script.child import start

        start.start(job, self, setup, self.confinement)


def script_from(
    name: str | os.PathLike[str], args: Iterable[object], is_module: bool, nproc_per_node: object
) -> CheckedScript:
    name, ranks = os.fspath(name), None
    if nproc_per_node is not None:
        try:
            ranks = DECLARED["world_size"](nproc_per_node)
        except ValueError as error:
            raise UsageError(f"nproc_per_node: {nproc_per_node!r:.80} {error}") from None
    path = name if is_module else os.path.abspath(_python_command(name) or name)
    return CheckedScript(path, tuple(map(str, args)), is_module=is_module, nproc_per_node=ranks)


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
