"""Datasets for the tests of Windows. Nothing here needs a POSIX system."""

import faulthandler
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import torch


class Numbers(torch.utils.data.Dataset):
    def __init__(self, **faults):
        self.faults = {index: name for name, index in faults.items()}

    def __len__(self):
        return 8

    def __getitem__(self, index):
        match self.faults.get(index):
            case "error":
                raise KeyError("no label")
            case "crash":
                faulthandler._read_null()
            case "retry":
                try_for_ever()
            case "hang":
                wait_for_ever()
        return torch.full((2**18,), float(index))


def wait_for_ever():
    time.sleep(600)


def try_for_ever():
    while True:
        try:
            return {}["pose"]
        except KeyError:
            time.sleep(0.01)


def three_faults():
    return Numbers(error=1, crash=3, hang=6)


class Locked(Numbers):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


class Unsharded(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(8))


class Lines(torch.utils.data.Dataset):
    def __init__(self, path):
        self.path = path

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return int(Path(self.path).read_text().split()[index])


class LeavesAHelper(Numbers):
    """Starts a process that would outlive the worker, and then waits."""

    def __init__(self, folder):
        self.folder = folder

    def __getitem__(self, index):
        helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        for pid in (os.getppid(), os.getpid(), helper.pid):
            Path(self.folder, f"{pid}.pid").touch()
        wait_for_ever()
