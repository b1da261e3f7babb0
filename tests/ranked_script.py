"""A DDP training script for the tests. Its arguments choose its launcher and its fault."""

import argparse
import contextlib
import ctypes
import os
import socket
import subprocess
import sys
import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Subset

#: The folder in which the script and its test leave marks for each other.
MARKS = os.environ.get("MARKS", ".")


class Rows(Dataset):
    def __init__(self, options, rank, length):
        self.options, self.rank, self.length = options, rank, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        fault = self.options.fault if self.rank == 1 and index % 16 in (6, 7) else None
        if fault in ("raise", "exit"):
            raise KeyError(f"no record {index}")
        if fault == "hang" and not os.path.exists(os.path.join(MARKS, "mended")):
            open(os.path.join(MARKS, "begun"), "w").close()
            time.sleep(600)
        row = torch.full((self.options.width,), float(index))
        return row + torch.rand(1) if self.options.noise else row


def loader_for(options, rank):
    dataset = Rows(options, rank, options.rows)
    arguments = {"batch_size": 4, "num_workers": options.workers}
    if options.fault == "same":
        return DataLoader(dataset, shuffle=True, **arguments)
    if options.fault == "uneven":
        return DataLoader(Subset(dataset, range(rank, options.rows - 16 * rank, 2)), **arguments)
    return DataLoader(dataset, sampler=DistributedSampler(dataset), **arguments)


def train(options, rank):
    if options.fault == "source" and rank == 1:
        raise FileNotFoundError("no shard for rank 1")
    dist.init_process_group("gloo", rank=rank, world_size=2)
    if options.fault == "seeded":
        torch.manual_seed(1)
    elif options.noise:
        torch.manual_seed(rank)
    if rank == 0 and not options.same_loaders:
        # Only this rank has this loader, so the ranks number their loaders differently.
        next(iter(DataLoader(Rows(options, 0, 8))))
    loader = loader_for(options, rank)
    held_out = DataLoader(Rows(options, 0, 16), batch_size=4)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(options.width, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    for epoch in range(options.epochs):
        if options.fault != "frozen" and hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        for batch in loader:
            if options.fault == "segfault" and rank == 1:
                ctypes.string_at(0)
            model(batch).sum().backward()
            optimizer.step()
        for _ in held_out if options.validate else ():
            pass
    if rank == 0:
        torch.save(model.state_dict(), "model.pt")
    dist.barrier()
    # A model that outlives its gloo group can deadlock torch 2.13 as it is freed.
    del model
    dist.destroy_process_group()


def run(rank, options):
    try:
        train(options, rank)
    except KeyError:
        if options.fault != "exit":
            raise
        sys.exit(1)


def other_rank():
    variables = {**os.environ, "LOCAL_RANK": "1", "WORLD_SIZE": "2"}
    return subprocess.Popen([sys.executable, *sys.argv], env=variables)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--launcher", choices=["spawn", "fork", "subprocess"])
    parser.add_argument("--fault")
    for name in ("validate", "noise", "same-loaders"):
        parser.add_argument(f"--{name}", action="store_true")
    for name, default in {"rows": 64, "width": 2, "workers": 0, "epochs": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    is_launcher = "LOCAL_RANK" not in os.environ
    if is_launcher:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(probe.getsockname()[1]))
    if options.launcher in ("spawn", "fork"):
        torch.multiprocessing.start_processes(run, (options,), 2, start_method=options.launcher)
    else:
        # This is how Lightning does it: the script is rank 0, and starts itself again.
        with other_rank() if is_launcher else contextlib.nullcontext():
            run(int(os.environ.get("LOCAL_RANK", 0)), options)
    if is_launcher:
        open("published", "w").close()


if __name__ == "__main__":
    main()
