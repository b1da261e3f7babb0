"""Settles whether torchrun starts a script. A check and a sizing ask before their first run."""

from __future__ import annotations

from dataclasses import replace

from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.settings import Settings
from pytest_dataloader.protocol.job import Job, Script


def launched_as(job: Job, settings: Settings) -> Job:
    """A script makes its own process group, so `world_size` can only mean what torchrun does."""
    script, size = job.source, settings.world_size
    if not isinstance(script, Script) or size == 1:
        return job
    if script.nproc_per_node not in (None, size):
        raise UsageError(
            f"nproc_per_node is {script.nproc_per_node} and world_size is {size}. For a script "
            "they mean the same: keep one"
        )
    return replace(job, source=replace(script, nproc_per_node=size))
