"""dataset-error: dataset[2] raised FileNotFoundError

Expected: FileNotFoundError: missing training sample: data/customer_003.pt
Includes Customers from customers.py; reduced state. Reads no data file.
"""

import argparse
import multiprocessing

import torch
from torch.utils.data import DataLoader, Dataset


class Customers(Dataset):
    def __init__(self, missing=None):
        self.missing = missing

    def __len__(self):
        return 4

    def __getitem__(self, index):
        path = f"data/customer_{index + 1:03}.pt"
        if index == self.missing:
            raise FileNotFoundError(f"missing training sample: {path}")
        return torch.full((3,), float(index))


def load(workers):
    torch.manual_seed(0)
    dataset = Customers(missing=2)
    loader = DataLoader(dataset, batch_sampler=[[2]], num_workers=workers)
    for _ in loader:
        pass


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--start", default="fork")
    args = parser.parse_args()
    multiprocessing.set_start_method(args.start, force=True)
    load(args.workers)


if __name__ == "__main__":
    main()
