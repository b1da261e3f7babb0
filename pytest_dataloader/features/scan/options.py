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
#: The outputs that have no header to know them by, each after its option.
Lists = tuple[tuple[str, Path], ...]
#: What a source may read to take a share of the data for itself, with the value for a lone process.
_ALONE = {
    r"(LOCAL_|GROUP_|ROLE_|NODE_|CROSS_)?RANK|SLURM_(PROCID|LOCALID|NODEID|GTIDS)": "0",
    r"(LOCAL_|GROUP_|ROLE_)?WORLD_SIZE|(LOCAL|CROSS)_SIZE": "1",
    r"SLURM_(NTASKS|NPROCS|NNODES|(JOB|STEP)_NUM_(TASKS|NODES)|(N|STEP_)?TASKS_PER_NODE)": "1",
    # A source that makes a process group gets one of its own, on a port that is free.
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "0",
    "TORCHELASTIC_USE_AGENT_STORE": "False",
    # MPI takes a process that has none of these for a lone one.
    r"(OMPI_COMM_WORLD|MV2_COMM_WORLD|PMIX?)_\w+|MPI_LOCAL(RANKID|NRANKS)": None,
}
_ALONE_IN_ARRAY = {"SLURM_ARRAY_TASK_(ID|MIN|MAX)": "0", "SLURM_ARRAY_TASK_(COUNT|STEP)": "1"}
#: SLURM gives the numbers from here on to a batch script and to an interactive shell.
_SPECIAL_STEPS = 0xFFFFFFF0


@dataclass(frozen=True)
class Options:
    journal: Path | None = None
    limit: int | None = None
    shard: Shard = (0, 1)
    #: Scans that share this machine's cores.
    neighbours: int = 1
    lists: Lists = ()
    #: Whether anyone can ask for the files that only bad samples need, which may take more reading.
    judges_files: bool = True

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
    """Each task of a SLURM array may run srun or torchrun, and then divides its share again."""
    shards = [_array_task(environment), _torchrun_rank(environment)]
    # Ranks are numbered across all of srun's tasks, unless each task has a torchrun of its own.
    if shards[1] == (0, 1) or environment.get("GROUP_WORLD_SIZE") == "1":
        shards.insert(1, _srun_task(environment))
    number, total = 0, 1
    for own, many in shards:
        number, total = number * many + own, total * many
    return number, total


def _srun_task(environment: Mapping[str, str]) -> Shard:
    """A batch script and an interactive shell have a task's variables too, but run only once."""
    if "SLURM_PROCID" not in environment or "SLURM_PTY_PORT" in environment:
        return 0, 1
    own = _number(environment, "SLURM_PROCID", 0)
    step = environment.get("SLURM_STEP_ID") or environment.get("SLURM_STEPID")
    if step is not None:
        is_task = step.isdecimal() and int(step) < _SPECIAL_STEPS
    else:
        # A container may have been given no more than the task's number and the count.
        is_task = (
            own > 0 or "SLURM_STEP_NUM_TASKS" in environment or "SLURM_JOB_ID" not in environment
        )
    if not is_task:
        return 0, 1
    tasks = _number(environment, "SLURM_STEP_NUM_TASKS", _number(environment, "SLURM_NTASKS", 1))
    if own >= tasks:
        raise UsageError(f"SLURM_PROCID={own} does not fit {tasks} tasks; give --shard I/N")
    return own, tasks


def _torchrun_rank(environment: Mapping[str, str]) -> Shard:
    ranks = _number(environment, "WORLD_SIZE", 1) if "RANK" in environment else 1
    rank = _number(environment, "RANK", 0) if ranks > 1 else 0
    if rank >= ranks:
        raise UsageError(f"RANK={rank} does not fit WORLD_SIZE={ranks}; give --shard I/N")
    return rank, max(1, ranks)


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


def hide_launcher(environment: MutableMapping[str, str], shard: Shard) -> None:
    """Every shard must build the whole dataset, since the scan itself divides it.

    An array whose tasks are no shards keeps its variables, since they may choose each one's data.
    """
    for pattern, value in {**_ALONE, **(_ALONE_IN_ARRAY if shard[1] > 1 else {})}.items():
        for name in [name for name in environment if re.fullmatch(pattern, name)]:
            if value is None:
                del environment[name]
            else:
                environment[name] = value
