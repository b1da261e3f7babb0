"""Jobs that print all that they can see, to be run with and without `watch`.

The arguments are start methods, and `main` for no workers. The collector is off, so that an object
which the taps merely tie into a cycle counts as kept.
"""

import contextlib
import copy
import dataclasses
import faulthandler
import gc
import hashlib
import importlib.util
import json
import multiprocessing
import os
import pickle
import random
import signal
import sys
import threading
import warnings
import weakref

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, get_worker_info


def digest(value):
    return hashlib.sha256(pickle.dumps(value)).hexdigest()


def kind(value):
    return [f"{each.__module__}.{each.__qualname__}" for each in type(value).__mro__]


def process_state():
    process = multiprocessing.current_process()
    return [kind(process), process.name, sorted(vars(process)), gc.get_freeze_count()]


class Counting(Dataset):
    """Each call leaves a mark, so one that the job did not make changes all later samples."""

    def __init__(self, bad=None):
        self.calls, self.bad, self.epoch = 0, bad, None

    def __len__(self):
        self.calls += 1
        return 12

    def __getitem__(self, index):
        self.calls += 1
        if index == self.bad:
            raise Frozen(index)
        return [index, self.calls, self.epoch or 0, random.random(), torch.rand(1).item()]


class Batched(Counting):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    index: object


class Picky:
    def __init__(self):
        self.calls = 0

    def __call__(self, rows):
        self.calls += 1
        if any(row[0] == 5 for row in rows):
            raise ValueError("five")
        return [self.calls, rows]


class Seeder:
    epoch = 0

    def __call__(self, worker):
        get_worker_info().dataset.epoch = self.epoch


class Introspecting(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        about = info and [kind(info), kind(info.dataset), info.id, info.seed, dir(info)]
        yield json.dumps([about, process_state()])


class LazyBatches:
    def __iter__(self):
        for _ in range(2):
            yield (random.randrange(12) for _ in range(3))


def each_batch(loader):
    """Goes on after an error, as a job that skips bad batches does."""
    iterator, seen = iter(loader), []
    while True:
        try:
            seen.append(next(iterator))
        except StopIteration:
            return seen
        except Exception as error:
            seen.append(type(error).__name__)


def attributes_and_types(**options):
    loader = DataLoader(Counting(), 4, True, collate_fn=list, worker_init_fn=Seeder(), **options)
    for epoch in range(2):
        loader.worker_init_fn.epoch = epoch
        iterator = iter(loader)
        yield kind(iterator), iter(iterator) is iterator, len(iterator), next(iterator)
        for holder in (loader, iterator, *getattr(iterator, "_workers", ())):
            yield kind(holder), {name: kind(value) for name, value in vars(holder).items()}
        yield list(iterator), digest(loader), digest(copy.deepcopy(loader))


def what_a_worker_sees(**options):
    yield list(DataLoader(Introspecting(), batch_size=None, **options))


def errors_that_are_caught(**options):
    for dataset in (Counting(bad=1), Batched(bad=1), Subset(Counting(bad=1), range(12))):
        loader = DataLoader(dataset, 4, collate_fn=Picky(), **options)
        yield each_batch(loader), digest(dataset), loader.collate_fn.calls
        if options:
            return


def what_stays_alive(**options):
    for ending in ("end", "break", "error") if "fork" in options.values() or not options else ():
        for persistent in (False, True) if options else (False,):
            dataset = Subset(Counting(bad=9 if ending == "error" else None), range(12))
            loader = DataLoader(dataset, 4, persistent_workers=persistent, **options)
            with contextlib.suppress(Exception):
                for batch in loader:  # noqa: B007
                    if ending == "break":
                        break
            watched = [weakref.ref(each) for each in (dataset, loader, batch[0])]
            del dataset, loader, batch
            yield [each() is None for each in watched], len(multiprocessing.active_children())
            gc.collect()
            yield [each() is None for each in watched], len(multiprocessing.active_children())


def persistent_iterator(**options):
    if options:
        loader = DataLoader(Counting(), 4, collate_fn=list, persistent_workers=True, **options)
        yield list(loader), iter(loader) is iter(loader), list(loader)


def saved_state(**options):
    if importlib.util.find_spec("torchdata"):
        from torchdata.stateful_dataloader import StatefulDataLoader

        loader = StatefulDataLoader(Counting(), 4, collate_fn=list, **options)
        iterator = iter(loader)
        yield kind(iterator), next(iterator), repr(loader.state_dict()), list(iterator)


def in_one_process():
    yield list(DataLoader(Counting(), batch_sampler=LazyBatches(), collate_fn=list))
    iterator = iter(DataLoader(Counting(), 4, collate_fn=list))
    yield list(iterator)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        list(DataLoader(range(2), pin_memory=True))
    yield [(each.filename, each.lineno) for each in caught]
    dataset = Counting()
    kept = weakref.ref(dataset)
    with contextlib.suppress(SystemExit):
        exit_after_an_error(dataset)
    del dataset
    yield kept() is None


def exit_after_an_error(dataset):
    try:
        raise ValueError(dataset)
    except ValueError:
        sys.exit(2)


def global_state():
    handlers = [repr(signal.getsignal(each)).split(" at ")[0] for each in signal.valid_signals()]
    threads = [each.name for each in threading.enumerate() if each.name != "QueueFeederThread"]
    draws = [random.random(), np.random.random(), torch.rand(1).item()]
    hooks = [sys.excepthook is sys.__excepthook__, faulthandler.is_enabled(), sys.gettrace()]
    start = multiprocessing.get_start_method(allow_none=True)
    return [handlers, threads, draws, hooks, start, process_state(), os.listdir()]


JOBS = (
    attributes_and_types,
    what_a_worker_sees,
    errors_that_are_caught,
    what_stays_alive,
    persistent_iterator,
    saved_state,
)

if __name__ == "__main__":
    gc.disable()
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    print(json.dumps(list(in_one_process())))
    for start in sys.argv[1:]:
        options = {} if start == "main" else {"num_workers": 1, "multiprocessing_context": start}
        # New interpreters are slow to start, and differ only in what a worker gets.
        for job in JOBS if start in ("main", "fork") else JOBS[:2]:
            for seen in job(**options):
                print(start, job.__name__, json.dumps(seen))
        print(start, json.dumps(global_state()))
