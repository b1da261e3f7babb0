"""Names what takes most of a loader's time."""

from __future__ import annotations

from pytest_dataloader.model.profile import Split
from pytest_dataloader.model.units import count, show_size
from pytest_dataloader.protocol.timings import Breakdown, Timings

#: Slow samples are the bottleneck if they make up this share of the work.
_OUTLIERS_SHARE = 0.25


def split_of(timings: Timings, sums: Breakdown) -> Split:
    with_workers = [each for each in timings.trials if each.workers and each.start_up is not None]
    start_up = 0.0
    if with_workers and timings.epoch_batches and not timings.persistent:
        # That is the loader's own setting, unless it has no workers.
        start_up = (with_workers[0].start_up or 0.0) / timings.epoch_batches
    parts = (sums.sampler, sums.fetch, sums.collate, sums.transfer)
    sampler, fetch, collate, transfer = (part / sums.batches for part in parts)
    return Split(sampler, fetch, collate, transfer, start_up)


def name(timings: Timings, sums: Breakdown, split: Split) -> tuple[str, str]:
    """A code for programs, and a sentence."""
    moving = split.collate + split.transfer
    longest = max(split.sampler, split.fetch, moving, split.start_up)
    slow = sum(each.seconds for each in sums.slow_samples)
    usual = timings.batches_read * (sums.typical_sample * timings.samples_per_batch + moving)
    if slow > _OUTLIERS_SHARE * (slow + usual):
        return "slow-samples", (
            f"{count(len(sums.slow_samples), 'slow sample')}, with {slow / (slow + usual):.0%} of "
            "the work that was timed. Batches come in order, so all wait for a slow one"
        )
    if longest == split.start_up:
        return "start-up", "starting the workers, which happens again in each epoch"
    if longest == split.sampler:
        return "sampler", "the sampler, which runs in the training process"
    if longest == split.fetch:
        return _of_fetching(sums)
    # In a worker, torch's collate stacks straight into shared memory, so that copy is in either.
    if 2 * sums.bare_copy > moving:
        size = show_size(sums.batch_bytes)
        return "large-batches", f"copying batches of {size} between processes"
    if split.collate > split.transfer:
        return "collate", "collating the samples into a batch"
    return "transfer", "pickling and sending the many objects of a batch"


def _of_fetching(sums: Breakdown) -> tuple[str, str]:
    idle = 1 - sums.computing / sums.fetch
    # A busy machine keeps a process off the processor too, but that process does not go to sleep.
    if idle > 0.5 and sums.sleeps >= sums.batches:
        return "waiting", (
            f"waiting in the dataset, as for a disk or a network: {idle:.0%} of a fetch uses no "
            "processor"
        )
    return "computing", "computing in the dataset, such as decoding or augmenting"
