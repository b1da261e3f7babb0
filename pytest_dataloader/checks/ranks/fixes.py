"""What to do about a fault that lies between the ranks."""

from __future__ import annotations

from pytest_dataloader.checks import text
from pytest_dataloader.checks.evidence import is_global
from pytest_dataloader.checks.ranks import splits
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.protocol.progress import Sampling

_WITH_A_SAMPLER = text.fix(
    "Give every rank the whole dataset, in one order, and let this sampler alone divide it. "
    "It takes the place of shuffle=True and of any other split:",
    text.code("sampler = torch.utils.data.DistributedSampler(dataset, shuffle=True)"),
    "Pass it as sampler=, and call sampler.set_epoch(epoch) before each epoch. If Lightning or "
    "accelerate adds the sampler for you, check the loader that it makes.",
)
_DEALT_IN_TURN = text.fix(
    "Deal the records out once, among all workers of all ranks. Use this in place of any "
    "split that is there, with records that are whole and in the same order in every process:",
    text.code(
        "info = torch.utils.data.get_worker_info()",
        "worker, workers = (info.id, info.num_workers) if info else (0, 1)",
        "shard, shards = self.rank * workers + worker, self.world_size * workers",
        "for dealt in zip(*[iter(records)] * shards):",
        "    yield dealt[shard]",
    ),
    "It drops a last round that is not full, so all ranks end together. Read the rank and the "
    "world size in __init__, since a spawned worker has no process group.",
)
_STOP_TOGETHER = text.fix(
    "Give every rank as many batches as the others. If the sampler cannot, end the epoch "
    "on all ranks when the first runs out:",
    text.code(
        "steps = torch.tensor(len(batches))  # on this rank's GPU under NCCL",
        "torch.distributed.all_reduce(steps, torch.distributed.ReduceOp.MIN)",
        "batches = batches[: int(steps)]",
    ),
)
_IN_THE_SAMPLER = text.fix(
    "Let the sampler divide the data. If it takes a rank and a world size, give it the real "
    "ones, and one seed on all ranks. Or else deal out what it yields:",
    text.code(
        "rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()",
        "for dealt in zip(*[iter(groups)] * size):",
        "    yield dealt[rank]",
    ),
)


def for_shares(trace: Trace) -> str:
    if splits.has_object_keys(trace):
        return _IN_THE_SAMPLER
    return _DEALT_IN_TURN if trace.loader.stream else _WITH_A_SAMPLER


def for_uneven(trace: Trace) -> str:
    if trace.loader.batched and trace.loader.batch_size is None:
        return _STOP_TOGETHER
    return for_shares(trace)


def for_frozen_shuffle(sampling: Sampling) -> str:
    if not sampling.takes_epoch:
        return (
            "Give the sampler a set_epoch(epoch) method, add that epoch to the seed of its "
            "shuffle, and call it before each epoch."
        )
    call = f"{sampling.takes_epoch}.set_epoch(epoch)"
    return text.fix(
        "Call this before each epoch, on every rank:",
        text.code(call),
        f"If your loop does, tell the test so: before_epoch=lambda loader, epoch: {call}. If the "
        "test does too, then the seed of the shuffle does not depend on the epoch.",
    )


def for_draws(generators: list[str]) -> list[str]:
    fix = []
    if any(map(is_global, generators)):
        fix += [
            text.fix(
                "Add the rank to the seed, after the model is built. Each worker's seed is drawn "
                "from its trainer's:",
                text.code("torch.manual_seed(seed + torch.distributed.get_rank())"),
                "Do the same for random and numpy, and for a generator= of the loader.",
            ),
        ]
    if stored := [path for path in generators if not is_global(path)]:
        fix.append(f"Put the rank into the seed of {text.first_few(stored)}.")
    return fix


def notes_on_draws(trace: Trace) -> list[str]:
    notes = ["Leave alike any seed that decides how the data is divided."]
    if trace.loader.has_init:
        notes.insert(0, "A worker_init_fn that seeds from the worker's id must add the rank too.")
    return notes
