"""Builds loaders from parts, with one planted fault or with none."""

import random
from dataclasses import dataclass

import numpy as np
import torch.distributed as dist
from hypothesis import strategies as st
from torch.utils.data import (
    ChainDataset,
    ConcatDataset,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Subset,
    get_worker_info,
)

import pytest_dataloader

CODES = {
    None: None,
    "unsplit": "duplicate-samples",
    "floor division": "missing-samples",
    "copied generator": "duplicate-randomness",
    "seeded by worker": "frozen-randomness",
    "spent sampler": "missing-samples",
    "divided twice": "missing-samples",
}
BATCH_SIZE = 8


@dataclass(frozen=True)
class Pipeline:
    is_stream: bool
    length: int
    workers: int
    shuffles: bool
    #: None, "added" to the data, or "own field".
    noise: str | None
    #: Each record is in the data this many times in a row.
    copies: int
    is_joined: bool
    has_ranks: bool
    fault: str | None

    def sample(self, row, rng):
        record = row // self.copies
        sample = {"name": f"record {record}", "x": np.full(3, float(record))}
        if self.noise == "added":
            sample["x"] += 0.1 * (rng or np.random).random(3)
        elif self.noise:
            sample["noise"] = (rng or np.random).random(3)
        return sample

    def rank_and_size(self):
        if self.has_ranks and dist.is_initialized():
            return dist.get_rank(), dist.get_world_size()
        return 0, 1

    def build(self):
        kind = Streamed if self.is_stream else Indexed
        rank, size = self.rank_and_size()
        rows = range(self.length)
        if self.fault == "divided twice":
            rows = rows[rank::size]
        data = kind(self, rows, is_last=True)
        if self.is_joined:
            parts = [kind(self, rows[:48], is_last=False), kind(self, rows[48:], is_last=True)]
            data = ChainDataset(parts) if self.is_stream else ConcatDataset(parts)
        options = {"num_workers": self.workers, "batch_size": BATCH_SIZE}
        if self.fault == "seeded by worker":
            options["worker_init_fn"] = np.random.seed
        if self.is_stream:
            return DataLoader(data, **options)
        data = Subset(data, range(len(data)))
        if self.fault == "spent sampler":
            return DataLoader(data, sampler=iter(range(len(data))), **options)
        if size > 1:
            return DataLoader(
                data, sampler=DistributedSampler(data, shuffle=self.shuffles), **options
            )
        return DataLoader(data, shuffle=self.shuffles, **options)

    def verdict(self):
        """The code that the bare test gives."""
        (result,) = pytest_dataloader.run(self.build, start="fork")
        return result.findings[0].code if result.findings else None


class Part:
    """Only the last part of a dataset has the fault."""

    def __init__(self, pipeline, rows, is_last):
        self.pipeline, self.rows = pipeline, rows
        self.fault = pipeline.fault if is_last else None
        self.rng = np.random.default_rng(0) if self.fault == "copied generator" else None
        self.rank, self.size = pipeline.rank_and_size()


class Indexed(Part, Dataset):
    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.pipeline.sample(self.rows[index], self.rng)


class Streamed(Part, IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        rows = self.rows[self.rank :: self.size]
        if self.fault == "floor division":
            each = len(rows) // workers
            rows = rows[worker * each : (worker + 1) * each]
        elif self.fault != "unsplit":
            rows = rows[worker::workers]
        buffer = []
        for row in rows:
            buffer.append(row)
            if len(buffer) > (20 if self.pipeline.shuffles else 0):
                yield self.pipeline.sample(buffer.pop(random.randrange(len(buffer))), self.rng)
        for row in buffer:
            yield self.pipeline.sample(row, self.rng)


@st.composite
def pipelines(draw):
    fault = draw(st.none() | st.sampled_from([each for each in CODES if each]))
    is_stream = fault in ("unsplit", "floor division")
    if fault in (None, "copied generator"):
        is_stream = draw(st.booleans())
    noises = ["added", "own field"]
    if fault not in ("copied generator", "seeded by worker"):
        noises.append(None)
    # Every number of workers and ranks divides these lengths, and none divides one more.
    length = draw(st.sampled_from([144, 384, 2400])) + (fault == "floor division")
    if fault == "divided twice":
        length = min(length, 384)
    return Pipeline(
        is_stream=is_stream,
        length=length,
        workers=draw(st.sampled_from([2, 3])),
        shuffles=fault == "seeded by worker" or draw(st.booleans()),
        noise=draw(st.sampled_from(noises)),
        copies=1 if fault == "divided twice" else draw(st.sampled_from([1, 1, 2])),
        is_joined=draw(st.booleans()),
        has_ranks=fault == "divided twice" or (not fault and draw(st.integers(0, 5)) == 5),
        fault=fault,
    )
