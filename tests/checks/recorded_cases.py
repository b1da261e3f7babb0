"""The runs that are recorded, and what the checks must say about each.

To add a case, add its run and a near miss to `RUNS`, add a row to `CASES`, and then run
`python tests/checks/record.py`. Keep the datasets small, since every sample is stored.
"""

import atexit
import mmap
import os
import random
import resource
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import hiding
import loaders
import numpy as np
import psutil
import ranked
import resumable
import torch
from loaders import MIB, Blocks, Noisy, Numbers, Stream, reseed, share
from pooled import Pooled
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, get_worker_info

from pytest_dataloader.features.script.source import CheckedScript
from pytest_dataloader.model.codes import COMPARED

#: A run sets this in the training process, and a spawned worker does not inherit that.
SCALE = 1


def bad_init(worker_id):
    raise OSError("no scratch disk")


def bad_indices():
    yield 0
    raise LookupError("no more classes")


class Swallowing(DataLoader):
    def __iter__(self):
        try:
            yield from super().__iter__()
        except OSError:
            return


class FailsAfterwards(DataLoader):
    def __iter__(self):
        yield from super().__iter__()
        raise KeyError("summary")


class Filtering(Numbers):
    def __getitems__(self, indices):
        return [index for index in indices if index != 5]


class Columns(Numbers):
    def __getitems__(self, indices):
        return [torch.tensor(indices), torch.tensor(indices)]


class Unready:
    """Can be pickled, but not unpickled."""

    def __reduce__(self):
        return int, ("not a number",)


def holding(part):
    dataset = Numbers()
    dataset.part = part
    return dataset


class AnyIndex(Numbers):
    def __getitem__(self, index):
        return 0


def linger(worker_id):
    """A worker that fails waits for this thread, so the loop times out before the worker dies."""
    threading.Thread(target=time.sleep, args=(3,), daemon=False).start()


def ranked_script(*args):
    path = Path(ranked.__file__).with_name("ranked_script.py")
    return CheckedScript(str(path), ("--launcher=fork", "--same-loaders", "--rows=40", *args))


def script(ending):
    Path("train.py").write_text(
        "from torch.utils.data import DataLoader\n"
        "def main():\n"
        "    list(DataLoader(range(4), num_workers=2))\n"
        f"{ending}\n"
    )
    return CheckedScript(os.path.abspath("train.py"))


def on_gpu():
    return torch.zeros(2).cuda().cpu()


def truncated_mapping():
    with open("mapped", "w+b") as file:
        file.truncate(mmap.PAGESIZE)
        mapped = mmap.mmap(file.fileno(), mmap.PAGESIZE)
        file.truncate(0)
        return mapped[0]


def abort_last_worker():
    # torch sees a death only while it waits for another worker, so the first one is slow.
    time.sleep(2) if share()[0] == 0 else os.abort()


def abort_at_exit(worker_id):
    atexit.register(abort_last_worker)


def abort_first_at_exit(worker_id):
    if worker_id == 0:
        atexit.register(os.abort)


def many_files(many):
    files = [open(os.devnull) for _ in range(many)]  # noqa: SIM115
    return torch.tensor([0, len(files)])


class Expanded(Numbers):
    """Takes no memory until it is stacked."""

    def __getitem__(self, index):
        return torch.tensor(index, dtype=torch.uint8).expand(100 * MIB)


def little_address_space(worker_id):
    most = psutil.Process().memory_info().vms + 300 * MIB
    resource.setrlimit(resource.RLIMIT_AS, (most, most))


def out_of_memory():
    raise OSError("Cannot allocate memory")


def small_page_file():
    raise OSError("[WinError 1455] The paging file is too small for this operation to complete")


class Caching(Numbers):
    def __init__(self):
        super().__init__(256)
        self.cache = {}

    def __getitem__(self, index):
        self.cache[index] = np.ones(MIB // 2, dtype=np.uint8)
        time.sleep(0.005)
        return index


class Centred(Numbers):
    def __init__(self, copies):
        super().__init__()
        self.rows, self.copies = np.arange(16.0).reshape(8, 2), copies
        self.reads = [0] * 8

    def __getitem__(self, index):
        self.reads[index] += 1
        row = self.rows[index].copy() if self.copies else self.rows[index]
        row -= 1
        return row


class Buffered(Numbers):
    def __init__(self, is_written):
        super().__init__()
        self.buffer, self.is_written = np.zeros(2), is_written

    def __getitem__(self, index):
        if self.is_written:
            self.buffer[:] = index
        return self.buffer


def retry(name, tries):
    for _ in range(tries):
        try:
            return getattr(torch, name)(2)
        except AttributeError:
            time.sleep(0.1)
    return torch.zeros(2)


class Scaled(Numbers):
    def __init__(self):
        super().__init__()
        self.epoch = 0

    def __getitem__(self, index):
        return index * SCALE + 100 * self.epoch


class ScaledStream(IterableDataset):
    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        start, step = share()
        return (n * SCALE + 100 * self.epoch for n in range(start, 16, step))


def rescaled(kind):
    """A source that sets the global in the trainer, which is a process of its own."""

    def build():
        global SCALE
        SCALE = 3
        return kind()

    return build


def scaled(row):
    return (row + 100) * SCALE


def reshuffling(kind, **options):
    sampler = DistributedSampler(range(32), num_replicas=1, rank=0)
    return lambda: kind(range(32), batch_size=4, sampler=sampler, num_workers=2, **options)


def set_samplers_epoch(loader, epoch):
    loader.sampler.set_epoch(epoch)


def set_epoch(loader, epoch):
    loader.dataset.epoch = epoch


def set_unread_attribute(loader, epoch):
    loader.dataset.label = epoch


def labelled(dataset):
    dataset.label = 0
    return dataset


class FloorDivided(IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        start, step = share()
        size = self.length // step
        return iter(range(start * size, (start + 1) * size))


class NoisyStream(IterableDataset):
    def __init__(self):
        self.rng = random.Random(1)

    def __iter__(self):
        start, step = share()
        return (n + self.rng.random() / 10 for n in range(start, 16, step))


def seed_by_id(worker_id):
    get_worker_info().dataset.rng.seed(worker_id + 10)


class Pairs:
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __iter__(self):
        return iter([[0, 1], [2, 3]])


class Watched:
    """A sampler that starts a thread in each epoch, until it has `most` of them."""

    def __init__(self, most):
        self.left = most

    def __iter__(self):
        if self.left:
            self.left -= 1
            threading.Thread(target=loaders.sleep, daemon=True).start()
        return iter([0])


def start_thread(worker_id):
    threading.Thread(target=loaders.sleep).start()


def start_brief_thread(worker_id):
    threading.Timer(3, int).start()


@dataclass
class Run:
    """One cell. Unless its settings say otherwise, it has two forked workers."""

    #: Makes the source, in a scratch folder.
    source: Callable
    settings: dict
    loader_args: dict
    before_epoch: Callable | None
    #: False stands for a release of torch in which the taps cannot see a fetch.
    watches_fetches: bool


def run(source, settings=(), *, before_epoch=None, watches_fetches=True, **loader_args):
    return Run(source, dict(settings), loader_args, before_epoch, watches_fetches)


def expanded_views():
    return [torch.zeros(2).expand(3, 2)]


def at_five(fault):
    return lambda: Numbers(at=5, fault=fault)


MAIN, SPAWN = {"start": "main"}, {"start": "spawn"}
TWO_EPOCHS = {"epochs": 2}
PERSISTENT = {"epochs": 2, "persistent": True}
#: Keeps the samples of a long dataset out of its recording.
UNCOMPARED = {"ignore": COMPARED}
ONE_BY_ONE = {"batch_size": None}
FOURS, EIGHTS = {"batch_size": 4}, {"batch_size": 8}

RESUMING = {**MAIN, "resume": 2}
RANKS = {**MAIN, "world_size": 2}
RUNS = {
    "healthy": run(Numbers, **FOURS),
    "shm_too_small": run(lambda: Blocks(length=12), {"shm": "5M"}),
    "shm_just_enough": run(lambda: Blocks(length=12), {"shm": "7M"}),
    "bus_error_with_room": run(at_five(truncated_mapping), {"shm": "16M"}, **FOURS),
    "over_memory": run(Caching, {**UNCOMPARED, "memory": "100M"}, batch_size=32),
    "within_memory": run(
        Caching, {**UNCOMPARED, "memory": "4G", "worker_memory": "128M"}, batch_size=32
    ),
    "worker_grows": run(Caching, {**UNCOMPARED, "worker_memory": "32M"}, batch_size=32),
    "no_address_space": run(Expanded, worker_init_fn=little_address_space, **FOURS),
    "own_memory_error": run(at_five(out_of_memory), **FOURS),
    "page_file": run(at_five(small_page_file), **FOURS),
    "pool_split": run(Pooled),
    "pool_unsplit": run(lambda: Pooled(shares=[range(24)] * 2)),
    "pool_short": run(lambda: Pooled(shares=[range(8), range(8, 16)])),
    "pool_rescaled": run(lambda: rescaled(lambda: Pooled(scaled)), {"start": "spawn"}),
    "endless": run(
        lambda: reshuffling(loaders.Endless), TWO_EPOCHS, before_epoch=set_samplers_epoch
    ),
    "not_endless": run(
        lambda: reshuffling(DataLoader), TWO_EPOCHS, before_epoch=set_samplers_epoch
    ),
    "too_many_files": run(at_five(lambda: many_files(80)), {"open_files": 64}, **FOURS),
    "few_enough_files": run(at_five(lambda: many_files(30)), {"open_files": 64}, **FOURS),
    "cuda_in_fork": run(at_five(on_gpu), {"cuda": "simulate"}, **ONE_BY_ONE),
    "cuda_in_trainer": run(at_five(on_gpu), {**MAIN, "cuda": "simulate"}, **ONE_BY_ONE),
    "view_pinned": run(expanded_views, {"cuda": "simulate"}, pin_memory=True, **ONE_BY_ONE),
    "view_not_pinned": run(expanded_views, {**MAIN, "cuda": "simulate"}, **ONE_BY_ONE),
    "unguarded_script": run(lambda: script("main()"), SPAWN),
    "guarded_script": run(lambda: script("if __name__ == '__main__': main()"), SPAWN),
    "state_not_rebuilt": run(lambda: holding(Unready()), SPAWN),
    "state_not_rebuilt_fork": run(lambda: holding(Unready()), **FOURS),
    "lock_in_spawn": run(lambda: holding(threading.Lock()), SPAWN),
    "lock_in_fork": run(lambda: holding(threading.Lock()), **FOURS),
    "lambda_in_spawn": run(Numbers, SPAWN, collate_fn=lambda rows: rows),
    "lambda_in_fork": run(Numbers, collate_fn=lambda rows: rows, **FOURS),
    "missing_record": run(at_five(loaders.missing), **FOURS),
    "missing_record_past_the_cut": run(at_five(loaders.missing), {"batches": 1}, **FOURS),
    "missing_record_untapped": run(at_five(loaders.missing), watches_fetches=False, **FOURS),
    "ragged": run(at_five(loaders.ragged), **FOURS),
    "ragged_in_a_list": run(at_five(loaders.ragged), collate_fn=list, **FOURS),
    "bad_init": run(Numbers, worker_init_fn=bad_init),
    "bad_init_no_workers": run(Numbers, MAIN, worker_init_fn=bad_init, **FOURS),
    "bad_sampler": run(lambda: lambda: DataLoader(Numbers(), sampler=bad_indices())),
    "swallowed": run(lambda: Swallowing(Numbers(at=5, fault=loaders.missing), **FOURS)),
    "stop_iteration": run(at_five(iter(()).__next__), MAIN),
    "lock_in_batch": run(at_five(threading.Lock), **ONE_BY_ONE),
    "lock_in_batch_no_workers": run(at_five(threading.Lock), MAIN, **ONE_BY_ONE),
    "lock_as_index": run(AnyIndex, sampler=[threading.Lock()]),
    "lock_as_index_no_workers": run(AnyIndex, MAIN, sampler=[threading.Lock()]),
    "batch_not_rebuilt": run(at_five(Unready), **ONE_BY_ONE),
    "batch_not_rebuilt_no_workers": run(at_five(Unready), MAIN, **ONE_BY_ONE),
    "index_not_rebuilt": run(AnyIndex, sampler=[Unready()], worker_init_fn=linger, timeout=1),
    "index_not_rebuilt_no_workers": run(AnyIndex, MAIN, sampler=[Unready()]),
    "segfault": run(at_five(loaders.segfault), **FOURS),
    "stuck": run(at_five(loaders.sleep), {"stall": 1}, **FOURS),
    "slow": run(at_five(lambda: time.sleep(1) or 0), {"stall": 3}, **ONE_BY_ONE),
    "dies_leaving": run(Numbers, SPAWN, worker_init_fn=abort_at_exit, **FOURS),
    "dies_leaving_unseen": run(Numbers, SPAWN, worker_init_fn=abort_first_at_exit, **FOURS),
    "source_raises": run(lambda: loaders.missing),
    "wrapper_raises": run(lambda: FailsAfterwards(Numbers(), **FOURS)),
    "short_batch": run(Filtering, MAIN, **FOURS),
    "columns": run(Columns, MAIN, collate_fn=list, **FOURS),
    "changes_its_rows": run(lambda: Centred(copies=False), {**MAIN, **TWO_EPOCHS}, **FOURS),
    "counts_its_reads": run(lambda: Centred(copies=True), {**MAIN, **TWO_EPOCHS}, **FOURS),
    "one_buffer": run(lambda: Buffered(is_written=True), MAIN, **FOURS),
    "one_constant": run(lambda: Buffered(is_written=False), MAIN, **FOURS),
    "one_batch_buffer": run(lambda: Buffered(is_written=True), **ONE_BY_ONE),
    "one_batch_constant": run(lambda: Buffered(is_written=False), **ONE_BY_ONE),
    "retries_for_ever": run(at_five(lambda: retry("eons", 10**9)), {"stall": 1}, **ONE_BY_ONE),
    "retries_twice": run(at_five(lambda: retry("eons", 2)), MAIN, **ONE_BY_ONE),
    "all_blank": run(lambda: hiding.BlankImage(range(12)), MAIN, **FOURS),
    "one_blank": run(lambda: hiding.BlankImage([5]), MAIN, **FOURS),
    "wrong_length": run(Numbers, MAIN, batch_sampler=Pairs(4)),
    "right_length": run(Numbers, MAIN, batch_sampler=Pairs(2)),
    "used_up": run(Numbers, {**MAIN, **TWO_EPOCHS}, sampler=iter([0, 1])),
    "thread_each_epoch": run(Numbers, {**MAIN, **TWO_EPOCHS}, sampler=Watched(100)),
    "three_threads": run(Numbers, {**MAIN, **TWO_EPOCHS}, sampler=Watched(3)),
    "never_leaves": run(Numbers, worker_init_fn=start_thread, **FOURS),
    "leaves_late": run(Numbers, worker_init_fn=start_brief_thread, **FOURS),
    "stale": run(Scaled, PERSISTENT, before_epoch=set_epoch, **FOURS),
    "stale_but_unread": run(
        lambda: labelled(Scaled()), PERSISTENT, before_epoch=set_unread_attribute, **FOURS
    ),
    "copied_generator": run(Noisy, **EIGHTS),
    "reseeded": run(Noisy, TWO_EPOCHS, worker_init_fn=reseed, **EIGHTS),
    "seeded_by_id": run(Noisy, TWO_EPOCHS, worker_init_fn=seed_by_id, **EIGHTS),
    "lost_global": run(lambda: rescaled(Scaled), SPAWN, **FOURS),
    "inherited_global": run(lambda: rescaled(Scaled), **FOURS),
    "stream_stale": run(ScaledStream, PERSISTENT, before_epoch=set_epoch, **EIGHTS),
    "stream_stale_but_unread": run(
        lambda: labelled(ScaledStream()), PERSISTENT, before_epoch=set_unread_attribute, **EIGHTS
    ),
    "stream_unsharded": run(lambda: Stream(16, sharded=False), **EIGHTS),
    "stream_sharded": run(lambda: Stream(16), **EIGHTS),
    "stream_remainder": run(lambda: FloorDivided(17), **EIGHTS),
    "stream_no_remainder": run(lambda: FloorDivided(16), **EIGHTS),
    "stream_copied_generator": run(NoisyStream, **FOURS),
    "stream_reseeded": run(NoisyStream, TWO_EPOCHS, worker_init_fn=reseed, **FOURS),
    "stream_seeded_by_id": run(NoisyStream, TWO_EPOCHS, worker_init_fn=seed_by_id, **FOURS),
    "stream_lost_global": run(lambda: rescaled(ScaledStream), SPAWN, **EIGHTS),
    "resumes_early": run(lambda: resumable.Skipping(resumable.Table(length=12), -1), RESUMING),
    "resumes_with_noise": run(
        lambda: resumable.Skipping(resumable.Table(resumable.only_noise, 12)), RESUMING
    ),
    "ranks_split": run(
        lambda: ranked.split, {**RANKS, **TWO_EPOCHS}, before_epoch=ranked.set_epoch
    ),
    "ranks_frozen": run(lambda: ranked.split, {**RANKS, **TWO_EPOCHS}),
    "ranks_unsplit": run(lambda: ranked.unsplit, RANKS),
    "ranks_padded": run(lambda: ranked.padded, RANKS),
    "ranks_uneven": run(lambda: ranked.one_row_over, RANKS),
    "ranks_split_twice": run(lambda: ranked.split_twice, RANKS),
    "ranks_trimmed": run(lambda: ranked.trimmed, RANKS),
    "ranks_seeded_alike": run(lambda: ranked.seeded_alike, RANKS),
    "ranks_left_unseeded": run(lambda: ranked.augmented, RANKS),
    "script_split": run(lambda: ranked_script("--noise"), MAIN),
    "script_frozen": run(lambda: ranked_script("--fault=frozen"), MAIN),
    "script_unsplit": run(lambda: ranked_script("--fault=same", "--epochs=1"), MAIN),
    "script_uneven": run(lambda: ranked_script("--fault=uneven"), {**MAIN, "stall": 8}),
    "script_seeded_alike": run(lambda: ranked_script("--fault=seeded", "--noise"), MAIN),
    "stream_inherited_global": run(lambda: rescaled(ScaledStream), **EIGHTS),
}


class Case(NamedTuple):
    run: str
    code: str
    #: Words of the finding. They tell apart two checks that give the same code.
    says: str
    #: A run that looks like it, and that must not get this finding.
    near_miss: str
    #: The near miss's own code, where it has another fault.
    instead: str | None = None


CASES = [
    Case("shm_too_small", "shm-exhausted", "/dev/shm has 5", "shm_just_enough"),
    Case("over_memory", "memory-limit", "the limit is 100", "within_memory"),
    Case("worker_grows", "worker-memory", "dataset.cache (dict) grew", "within_memory"),
    Case("no_address_space", "memory-limit", "address space", "own_memory_error", "dataset-error"),
    Case("page_file", "page-file-exhausted", "error 1455", "own_memory_error", "dataset-error"),
    Case("pool_unsplit", "duplicate-samples", "exactly one worker", "pool_split"),
    Case("pool_short", "missing-samples", "exactly one worker", "pool_split"),
    Case("pool_rescaled", "data-mismatch", "do not occur with no workers", "pool_split"),
    Case("endless", "frozen-shuffle", "one epoch behind", "not_endless"),
    Case("too_many_files", "open-files-exhausted", "limit of 64 open", "few_enough_files"),
    Case("cuda_in_fork", "cuda-in-worker", "worker 1 used CUDA", "cuda_in_trainer"),
    Case("unguarded_script", "missing-main-guard", "train.py:", "guarded_script"),
    Case("state_not_rebuilt", "unpicklable-state", "rebuilding it in", "state_not_rebuilt_fork"),
    Case("lock_in_spawn", "unpicklable-state", "dataset.part cannot be", "lock_in_fork"),
    Case("lambda_in_spawn", "unpicklable-callable", "collate_fn cannot be", "lambda_in_fork"),
    Case("missing_record", "dataset-error", "dataset[5] raised", "missing_record_past_the_cut"),
    Case("ragged", "collate-error", "dataset[5] differs", "ragged_in_a_list"),
    Case("view_pinned", "collate-error", "in torch's pin thread", "view_not_pinned"),
    Case("bad_init", "worker-init-error", "worker_init_fn raised", "bad_init_no_workers"),
    Case("bad_sampler", "sampler-error", "the sampler raised LookupError", "healthy"),
    Case("swallowed", "traceback-lost", "swallowed it", "missing_record", "dataset-error"),
    Case("all_blank", "hidden-error", "12 of 12 reads hid an error", "one_blank"),
    Case("stop_iteration", "missing-samples", "5 of 8 batches", "missing_record_past_the_cut"),
    Case("lock_in_batch", "unpicklable-batch", "cannot leave worker", "lock_in_batch_no_workers"),
    Case("lock_as_index", "sampler-error", "indices cannot be sent", "lock_as_index_no_workers"),
    Case("batch_not_rebuilt", "unpicklable-batch", "be rebuilt", "batch_not_rebuilt_no_workers"),
    Case("index_not_rebuilt", "sampler-error", "cannot unpickle", "index_not_rebuilt_no_workers"),
    Case("segfault", "worker-crash", "SIGSEGV(-11) while reading dataset[5]", "healthy"),
    Case("bus_error_with_room", "worker-crash", "had room", "shm_too_small", "shm-exhausted"),
    Case("stuck", "hang", "worker 1 is stuck reading dataset[5]", "slow"),
    Case("dies_leaving", "worker-crash", "while it shut down", "dies_leaving_unseen"),
    Case("source_raises", "source-error", "building the loader raised", "healthy"),
    Case("wrapper_raises", "source-error", "around the loader", "swallowed", "traceback-lost"),
    Case(
        "missing_record_untapped",
        "dataset-error",
        "a worker raised FileNotFoundError",
        "wrapper_raises",
        "source-error",
    ),
    Case("short_batch", "missing-samples", "returned 3 samples for the 4 indices", "columns"),
    Case("changes_its_rows", "dataset-mutated", "dataset.rows", "counts_its_reads"),
    Case("one_buffer", "aliased-samples", "lies in dataset.buffer", "one_constant"),
    Case("one_batch_buffer", "aliased-samples", "a worker's batches share", "one_batch_constant"),
    Case("retries_for_ever", "hang", "where it catches AttributeError", "retries_twice"),
    Case("wrong_length", "length-mismatch", "is 4, but 2 batches came", "right_length"),
    Case("used_up", "missing-samples", "is used up", "right_length"),
    Case("thread_each_epoch", "process-leak", "1 more thread", "three_threads"),
    Case("never_leaves", "slow-shutdown", "loses 10 s", "leaves_late"),
    Case("resumes_early", "resume-mismatch", "repeats 4 samples", "resumes_with_noise"),
    Case("ranks_frozen", "frozen-shuffle", "loader.sampler.set_epoch(epoch)", "ranks_split"),
    Case("ranks_unsplit", "duplicate-samples", "the ranks repeat 32 samples", "ranks_padded"),
    Case("ranks_uneven", "uneven-ranks", "rank 1: 4 batches", "ranks_padded"),
    Case("ranks_split_twice", "missing-samples", "no rank reads 32 samples", "ranks_trimmed"),
    Case("ranks_seeded_alike", "duplicate-randomness", "the ranks draw", "ranks_left_unseeded"),
    Case("script_frozen", "frozen-shuffle", "loader.sampler.set_epoch(epoch)", "script_split"),
    Case("script_unsplit", "duplicate-samples", "read the same samples", "script_split"),
    Case("script_uneven", "uneven-ranks", "rank 1: 3 batches", "script_split"),
    Case("script_seeded_alike", "duplicate-randomness", "the ranks draw", "script_split"),
    Case("stale", "stale-worker-state", "dataset.epoch: 0 -> 1", "stale_but_unread"),
    Case("copied_generator", "duplicate-randomness", "from dataset.rng", "reseeded"),
    Case("seeded_by_id", "frozen-randomness", "draws of dataset.rng", "reseeded"),
    Case("lost_global", "data-mismatch", "in 7 of 8 samples", "inherited_global"),
    Case("stream_stale", "stale-worker-state", "dataset.epoch: 0 -> 1", "stream_stale_but_unread"),
    Case("stream_unsharded", "duplicate-samples", "repeat 16 samples", "stream_sharded"),
    Case("stream_remainder", "missing-samples", "sample = 16", "stream_no_remainder"),
    Case("stream_copied_generator", "duplicate-randomness", "dataset.rng", "stream_reseeded"),
    Case("stream_seeded_by_id", "frozen-randomness", "draws of dataset.rng", "stream_reseeded"),
    Case("stream_lost_global", "data-mismatch", "do not occur with no", "stream_inherited_global"),
]
