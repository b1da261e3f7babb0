"""What the processes of a watched command are told."""

from __future__ import annotations

from dataclasses import dataclass

from pytest_dataloader.protocol.programs import Program


@dataclass(frozen=True)
class Watch(Program):
    """A command as it is, for as long as it runs. Nothing is cut, paced, seeded or limited."""

    runner = "pytest_dataloader.features.watch.child.trainer:WatchHooks"
    only_watches = True
