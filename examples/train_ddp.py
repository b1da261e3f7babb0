"""A DDP script for torchrun. Without --set-epoch, every epoch has the first one's order."""

import argparse

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--set-epoch", action="store_true")
    options = parser.parse_args()

    dist.init_process_group("gloo")
    dataset = TensorDataset(torch.linspace(0, 1, 128).view(64, 2))
    sampler = DistributedSampler(dataset, shuffle=True)
    loader = DataLoader(dataset, batch_size=8, sampler=sampler, num_workers=1)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for epoch in range(2):
        if options.set_epoch:
            sampler.set_epoch(epoch)
        for (rows,) in loader:
            optimizer.zero_grad()
            model(rows).square().mean().backward()
            optimizer.step()
    # A model that outlives its gloo group can deadlock torch 2.13 as it is freed.
    del model
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
