"""Loaders aimed at the changes that the plugin makes to a process.

Each would get a wrong verdict if one of those changes reached further than it should.
"""

import atexit
import ctypes
import gc
import multiprocessing
import os
import signal
import subprocess
import tempfile
import threading
import time
import uuid
import warnings
from collections import UserDict
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import numpy as np
import torch
from loaders import MIB, Blocks, Numbers
from torch.utils.data import DataLoader, get_worker_info


@dataclass
class Aimed:
    build: object
    #: The cells in which it is worth running, each with its finding or None.
    cells: dict
    settings: dict = field(default_factory=dict)
    #: Whether building it in the test is harmless to the test process, and means the same.
    in_test: bool = True


LOADERS = {}


def aimed(settings=None, in_test=True, **cells):
    def register(build):
        LOADERS[build.__name__] = Aimed(build, cells, settings or {}, in_test)
        return build

    return register


class Calls(Numbers):
    """Calls a function for every sample."""

    def __init__(self, function, *args, length=8):
        super().__init__(length)
        self.function, self.args = function, args

    def __getitem__(self, index):
        made = self.function(index, *self.args)
        return index if made is None else made


def loader(dataset, **options):
    return DataLoader(dataset, **{"batch_size": 2, "num_workers": 2, **options})


def in_parallel(index):
    torch.ones(2**20).mul_(2)


def two_threads(worker_id):
    torch.set_num_threads(2)


@aimed({"stall": 2}, fork="hang")
def threaded_workers_after_openmp():
    in_parallel(0)
    return loader(Calls(in_parallel), worker_init_fn=two_threads)


@aimed(main=None, fork=None)
def parallel_operations():
    in_parallel(0)
    return loader(Calls(in_parallel))


def raise_signal(index, number):
    signal.raise_signal(number)


@aimed(main=None, fork=None)
def own_alarm_handler():
    signal.signal(signal.SIGALRM, lambda *_: None)
    return loader(Calls(raise_signal, signal.SIGALRM))


def preempted(*_):
    raise InterruptedError("the job was preempted")


@aimed(main="dataset-error")
def own_user_signal_handler():
    signal.signal(signal.SIGUSR1, preempted)
    return loader(Calls(raise_signal, signal.SIGUSR1))


def warn(index):
    warnings.warn("the image is truncated", RuntimeWarning, stacklevel=1)


@aimed(main="dataset-error", spawn=None)
def warnings_made_errors():
    warnings.filterwarnings("error", "the image is truncated")
    return loader(Calls(warn))


@aimed(fork=None)
def only_warns():
    return loader(Calls(warn))


@aimed(spawn=None)
def chooses_fork_for_its_lambda():
    multiprocessing.set_start_method("fork", force=True)
    return loader(Calls(lambda index: None))


@aimed(fork="unpicklable-callable")
def names_spawn_despite_its_lambda():
    return loader(Calls(lambda index: None), multiprocessing_context="spawn")


def count_up(index, counter):
    with counter.get_lock():
        counter.value += 1


@aimed(spawn=None)
def counter_of_the_default_context():
    return loader(Calls(count_up, multiprocessing.Value("i", 0)))


@aimed(in_test=False, spawn="unpicklable-state")
def counter_of_the_fork_context():
    return loader(Calls(count_up, multiprocessing.get_context("fork").Value("i", 0)))


def read_cache(index, name, folder):
    """Worker 0 fills a block in the first epoch, and expects it to be there in the second."""
    if index == 0:
        made = Path(folder.name, "made")
        time.sleep(1.5 * made.exists())  # The last worker's tracker has acted by then.
        SharedMemory(name, create=not made.exists(), size=64).close()
        made.touch()


@aimed({"epochs": 2}, in_test=False, main=None, fork="dataset-error")
def block_made_by_a_worker():
    return loader(Calls(read_cache, uuid.uuid4().hex[:12], Folder()))


class Folder:
    """A new folder for each run, which goes with the process that made it."""

    def __init__(self):
        made = tempfile.TemporaryDirectory(dir=multiprocessing.util.get_temp_dir())
        FOLDERS.append(made)
        self.name = made.name


FOLDERS = []


class OneShotMapping(Mapping):
    def __init__(self, index):
        self.fields = {"x": index}

    def __getitem__(self, name):
        return self.fields.pop(name)

    def __iter__(self):
        return iter(["x"])

    def __len__(self):
        return 1


class OneShotDict(UserDict):
    def __init__(self, index):
        super().__init__(x=index)

    def __getitem__(self, name):
        return self.data.pop(name)


class DrainingList(list):
    def __init__(self, index):
        super().__init__([index])

    def __iter__(self):
        while self:
            yield self.pop()


class SealedArray(np.ndarray):
    def reshape(self, *args):
        os.abort()


def sealed(index):
    return np.full(2, index).view(SealedArray)


def hostile_fields(index):
    return OneShotMapping(index), OneShotDict(index), DrainingList(index), sealed(index)


def read_once(samples):
    return [one["x"] + two["x"] + next(iter(three)) for one, two, three, _ in samples]


@aimed({"shm": "8M"}, fork=None)
def samples_that_can_be_read_once():
    return loader(Calls(hostile_fields), collate_fn=read_once)


class CountedByDraining:
    def __init__(self):
        self.left = iter(range(8))

    def __len__(self):
        return sum(1 for _ in self.left)

    def __iter__(self):
        yield next(self.left)
        yield from self.left


@aimed(main=None, fork=None)
def sampler_that_its_length_uses_up():
    return loader(Numbers(), sampler=CountedByDraining())


def fail_at_exit(worker_id):
    """torch sees a death only while it waits for another worker, so the first one is slow."""
    time.sleep(3) if worker_id == 0 else os.abort()


def register_exit_handler(worker_id):
    atexit.register(fail_at_exit, worker_id)


@aimed(spawn="worker-crash")
def exit_handler_that_aborts():
    return loader(Numbers(), worker_init_fn=register_exit_handler)


def register_native_exit_handler(worker_id):
    library = ctypes.CDLL("libc.so.6")
    hook, argument = (library.abort, 0) if worker_id else (library.sleep, 3)
    library.__cxa_atexit(hook, argument, None)


@aimed(fork=None, spawn="worker-crash")
def native_exit_handler_that_aborts():
    return loader(Numbers(), worker_init_fn=register_native_exit_handler)


class Endless:
    def __len__(self):
        return 6

    def __iter__(self):
        while True:
            yield from ([index] for index in range(6))


class KeepsWorkers(DataLoader):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.running = super().__iter__()

    def __iter__(self):
        return (next(self.running) for _ in range(len(self)))


@aimed({"shm": "7M", "epochs": 2}, main=None, fork=None)
def workers_started_by_the_constructor():
    return KeepsWorkers(Blocks(), batch_sampler=Endless(), num_workers=2)


class WhileHelping:
    def __init__(self):
        self.commands = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
        context = multiprocessing.get_context("fork")
        self.renderer = context.Process(target=time.sleep, args=(60,), daemon=True)
        self.renderer.start()

    def __iter__(self):
        assert self.commands.poll() is None and self.renderer.is_alive()
        return iter(range(8))


@aimed(main=None, fork=None)
def sampler_that_asks_after_its_helpers():
    return loader(Numbers(), sampler=WhileHelping())


class Reader:
    def __init__(self):
        self.itself, self.descriptor = self, os.open(os.__file__, os.O_RDONLY)

    def __del__(self):
        os.close(self.descriptor)


def read_and_collect(index):
    Reader()
    if index % 20 == 0:
        gc.collect()


@aimed({"open_files": 48}, main=None, fork=None)
def files_closed_by_the_collector():
    return loader(Calls(read_and_collect, length=80), num_workers=1)


def open_many(index, many):
    for descriptor in [os.open(os.__file__, os.O_RDONLY) for _ in range(many)]:
        os.close(descriptor)


@aimed({"open_files": 64}, main=None)
def one_file_within_the_limit():
    return loader(Calls(open_many, 61))


@aimed({"open_files": 64}, main="open-files-exhausted")
def one_file_over_the_limit():
    return loader(Calls(open_many, 62))


@aimed({"shm": "41M", "stall": 5}, fork="shm-exhausted")
def five_batches_fit_and_six_do_not():
    return loader(Blocks(4 * MIB))


@aimed({"shm": "49M"}, fork=None)
def six_batches_fit():
    return loader(Blocks(4 * MIB))


def take_turn(index, turns):
    turns.acquire()


class GivesTurns(DataLoader):
    def __iter__(self):
        for batch in super().__iter__():
            yield batch
            self.dataset.args[0].release()


@aimed({"shm": "8M", "stall": 2}, in_test=False, fork=None)
def workers_that_wait_for_the_loop():
    return GivesTurns(Calls(take_turn, multiprocessing.Semaphore(1)), num_workers=1)


def from_inner_loader(index):
    return sum(DataLoader(range(index + 1))).item()


@aimed(main=None, fork=None)
def dataset_with_a_loader_of_its_own():
    return loader(Calls(from_inner_loader))


def own_identity(index, name):
    assert get_worker_info() or threading.current_thread() is threading.main_thread()
    assert multiprocessing.current_process().name.startswith(name)


@aimed(main=None, fork=None, spawn=None)
def dataset_that_knows_the_main_process():
    return loader(Calls(own_identity, ("MainProcess", "Process-")))


@aimed(in_test=False, spawn=None)
def persistent_workers_from_before_the_lambda():
    dataset = Calls(warn)
    made = loader(dataset, persistent_workers=True)
    next(iter(made))
    dataset.function = lambda index: None
    return made


@aimed(in_test=False, fork=None)
def process_pool_that_stays_open():
    FOLDERS.append(ProcessPoolExecutor(1))
    return loader(list(FOLDERS[-1].map(abs, range(8))))


class KeepsOnlyTheIterator:
    def __init__(self):
        self.batches = iter(loader(Numbers()))

    def __iter__(self):
        return self.batches


@aimed(in_test=False, fork=None)
def wrapper_without_its_loader():
    return KeepsOnlyTheIterator()
