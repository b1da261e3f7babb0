"""What a scan takes besides the settings, and the shard that a launcher gives this process."""

from __future__ import annotations

import re
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass, replace
from pathlib import Path

from pytest_dataloader.model.cell import Cell, cells_of
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.platforms import QUICKEST_START
from pytest_dataloader.model.settings import Settings
from pytest_dataloader.system import cgroups

Shard = tuple[int, int]
#: What a source may read to take a share of the data for itself, with the value for a lone process.
_ALONE = {"RANK": "0", "WORLD_SIZE": "1"}


@dataclass(frozen=True)
class Options:
    journal: Path | None = None
    limit: int | None = None
    shard: Shard = (0, 1)
    #: Scans that share this machine's cores.
    neighbours: int = 1

    def __post_init__(self) -> None:
        if self.limit is not None and (type(self.limit) is not int or self.limit < 1):
            raise UsageError(f"limit must be a number of samples, such as 1000, not {self.limit!r}")

    def workers_in(self, cell: Cell) -> int:
        if cell.workers is not None:
            return cell.workers
        return max(1, min(256, cgroups.usable_cores() // self.neighbours))


def only_cell(settings: Settings) -> Cell:
    """Outside a test, a scan forks unless the settings or the user's code say otherwise."""
    starts = settings.start if settings.start_is_given else (QUICKEST_START,)
    cells = cells_of(replace(settings, start=starts))
    if len(cells) > 1:
        raise UsageError("a scan reads each sample once: give one `start` and one `workers`")
    return cells[0]


def parse_shard(typed: str) -> Shard:
    match = re.fullmatch(r"\s*(\d{1,6})\s*(?:/|-?of-?)\s*(\d{1,6})\s*", typed)
    if not match or int(match[1]) >= int(match[2]):
        raise UsageError(f"--shard {typed!r}: write I/N, where I counts from 0 to N-1, as in 0/8")
    return int(match[1]), int(match[2])


def _number(environment: Mapping[str, str], name: str, default: int) -> int:
    value = environment.get(name) or str(default)
    if not value.isdecimal():
        raise UsageError(f"{name} is {value!r}, and not a number; give --shard I/N")
    return int(value)


def launchers_shard(environment: Mapping[str, str]) -> Shard:
    """Each task of a SLURM array may run torchrun, and then divides its share again."""
    task, tasks = _array_task(environment)
    ranks = _number(environment, "WORLD_SIZE", 1) if "RANK" in environment else 1
    rank = _number(environment, "RANK", 0) if ranks > 1 else 0
    if rank >= ranks:
        raise UsageError(f"RANK={rank} does not fit WORLD_SIZE={ranks}; give --shard I/N")
    return task * ranks + rank, tasks * ranks


def _array_task(environment: Mapping[str, str]) -> Shard:
    if "SLURM_ARRAY_TASK_ID" not in environment:
        return 0, 1
    own, first, last, tasks = (
        _number(environment, f"SLURM_ARRAY_TASK_{name}", 0)
        for name in ("ID", "MIN", "MAX", "COUNT")
    )
    step = _number(environment, "SLURM_ARRAY_TASK_STEP", 1)
    ids = range(first, last + 1, step or 1)
    if len(ids) != tasks or own not in ids:
        raise UsageError(
            "the SLURM array's task ids are not an even run, so they do not say which shard this "
            "is; give --shard $SLURM_ARRAY_TASK_ID/N"
        )
    return ids.index(own), tasks


def neighbours(environment: Mapping[str, str]) -> int:
    return max(1, _number(environment, "LOCAL_WORLD_SIZE", 1))


def hide_launcher(environment: MutableMapping[str, str]) -> None:
    """Every shard must build the whole dataset, since the scan itself divides it."""
    environment.update({name: value for name, value in _ALONE.items() if name in environment})
