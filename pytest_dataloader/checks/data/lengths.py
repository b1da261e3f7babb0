"""A wrong `len(loader)`, which misleads schedules and trainers, and batches that come short.

The plain loop never asks for the length, and asking may have effects, so an extra run asks. A
sampler that always gives one number of batches must know it. Any other length may be an estimate,
and is a fault only where no estimate could be so far out.
"""

from __future__ import annotations

import multiprocessing
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pytest_dataloader.checks import text
from pytest_dataloader.checks.evidence import NO_SAMPLES, ExtraRuns
from pytest_dataloader.checks.registry import Check, ComparingCheck
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Claim, Finding
from pytest_dataloader.model.units import count
from pytest_dataloader.protocol.programs import Experiment, Pass
from pytest_dataloader.protocol.progress import Counted, Feed, PassDone
from pytest_dataloader.protocol.usage import Batch

#: An estimate may be this many times too large or too small.
_ESTIMATE_FACTOR = 2
#: A sampler that packs at random shows it within this many passes.
_TRIES = 8
#: Of a loader that `before_epoch` changes, this many epochs are compared with their lengths.
_MOST_EPOCHS = 3


def pytest_dataloader_checks() -> list[Check | ComparingCheck]:
    return [
        ComparingCheck("length-mismatch", wrong_length, order=50, applies=_has_own_length),
        Check("missing-samples", short_batch, is_cause=True, order=90),
    ]


@dataclass(frozen=True)
class _Mismatch:
    epoch: int
    length: int
    batches: int
    #: The batches were counted at the sampler, since the run was cut short.
    was_counted: bool

    def __str__(self) -> str:
        batches = count(self.batches, "batch", "batches")
        came = f"the sampler asks for {batches}" if self.was_counted else f"{batches} came"
        when = f" in epoch {self.epoch}" if self.epoch else ""
        return f"len(loader) is {self.length:,}, but {came}{when}"


def _has_own_length(real: Trace) -> bool:
    feed = real.loader.feed
    if not (feed and feed.length_class and real.own_passes):
        return False
    return feed.is_countable or real.own_passes[0].is_whole


def wrong_length(real: Trace, extra_runs: ExtraRuns, caveats: list[str]) -> Iterator[Finding]:
    feed = real.loader.feed
    assert feed
    if not (mismatch := _first_mismatch(real, feed, extra_runs)):
        return
    if feed.is_countable:
        is_fault = _sampler_should_know(real, mismatch, extra_runs)
    else:
        is_fault = _is_no_estimate(real, mismatch, extra_runs)
    if is_fault:
        yield _finding(real, feed, mismatch)
    else:
        caveats.append(f"{mismatch}; {_method(feed)} was taken for an estimate")


def _first_mismatch(real: Trace, feed: Feed, extra_runs: ExtraRuns) -> _Mismatch | None:
    changes = feed.is_countable and extra_runs.has_before_epoch
    passes = real.own_passes[: _MOST_EPOCHS if changes else 1]
    experiment = Experiment(ask_length=True, count_requests=not all(p.is_whole for p in passes))
    # A wrapper's length may depend on the number of workers. None of them starts in this run.
    asked = extra_runs.run(
        map(Pass, range(len(passes))), NO_SAMPLES, experiment, start=real.way_of_loading
    )
    for epoch, (done, counted) in enumerate(zip(passes, asked.all(Counted), strict=False)):
        batches = _batches_in(done, counted)
        if batches and counted.length is not None and counted.length != batches:
            mismatch = _Mismatch(epoch, counted.length, batches, was_counted=not done.is_whole)
            return None if _is_only_tails(real, mismatch) else mismatch
    return None


def _batches_in(done: PassDone, counted: Counted) -> int | None:
    if done.is_whole:
        return done.batches
    # A count below what the loop got shows only that asking for the length used something up.
    return counted.requests if (counted.requests or 0) >= done.batches else None


def _is_only_tails(real: Trace, mismatch: _Mismatch) -> bool:
    """Each worker ends its share of a stream with a short batch, or drops one."""
    return real.loader.stream and abs(mismatch.length - mismatch.batches) < real.loader.workers


def _is_far_out(length: int, batches: int, workers: int = 0) -> bool:
    fewer, more = sorted((length, batches))
    # A length of 0 stands for one that is not known yet.
    return fewer > 0 and more > _ESTIMATE_FACTOR * fewer + workers


def _sampler_should_know(real: Trace, mismatch: _Mismatch, extra_runs: ExtraRuns) -> bool:
    seed = real.plan.settings.seed
    earlier = [Pass(epoch) for epoch in range(mismatch.epoch)]
    again = [Pass(mismatch.epoch, seed=seed + number) for number in range(_TRIES)]
    experiment = Experiment(ask_length=True, count_requests=True)
    run = extra_runs.run([*earlier, *again], NO_SAMPLES, experiment)
    # A sampler that is used up has a finding of its own.
    tries = [each for each in run.all(Counted)[len(earlier) :] if each.requests]
    return bool(tries) and (_is_steady(tries, mismatch) or _are_all_far_out(tries, mismatch))


def _is_steady(tries: Sequence[Counted], mismatch: _Mismatch) -> bool:
    return set(tries) == {Counted(mismatch.length, mismatch.batches)}


def _are_all_far_out(tries: Sequence[Counted], mismatch: _Mismatch) -> bool:
    pairs = [(each.length or 0, each.requests or 0) for each in tries]
    return all(_is_far_out(*pair) for pair in [*pairs, (mismatch.length, mismatch.batches)])


def _is_no_estimate(real: Trace, mismatch: _Mismatch, extra_runs: ExtraRuns) -> bool:
    info = real.loader
    if not _is_far_out(mismatch.length, mismatch.batches, info.workers):
        return False
    if info.workers == info.own_workers or not info.stream:
        return True
    # A stream may be cut to size for the number of workers that its author chose.
    start = real.start if info.workers else _quickest_start()
    as_built = extra_runs.run(
        [Pass(0)],
        NO_SAMPLES,
        Experiment(),
        start=start if info.own_workers else "main",
        workers=info.own_workers,
        batches=real.plan.settings.batches,
    )
    is_out = _is_far_out(mismatch.length, as_built.delivered, info.own_workers)
    return is_out and not as_built.cut_short


def _quickest_start() -> str:
    return "fork" if "fork" in multiprocessing.get_all_start_methods() else "spawn"


def _method(feed: Feed) -> str:
    return f"{feed.length_class}.__len__"


def _claim(feed: Feed, mismatch: _Mismatch) -> Claim:
    counted = "loader"
    if mismatch.was_counted:
        counted = "loader.sampler if loader.batch_sampler is None else loader.batch_sampler"
        counted = f"({counted})"
    condition = "length == batches"
    if not feed.is_countable:
        condition = f"max(length, batches) <= {_ESTIMATE_FACTOR} * min(length, batches)"
    return Claim(
        lines=(f"length, batches = load(args.workers)[{mismatch.epoch}]",),
        condition=condition,
        message="len(loader) is not the number of batches",
        measure=f"(len(loader), sum(1 for _ in {counted}))",
    )


def _finding(real: Trace, feed: Feed, mismatch: _Mismatch) -> Finding:
    whose = f"The length is that of the {feed.role}, {feed.name}"
    if feed.length_class != feed.name:
        whose += f", which inherits it from {feed.length_class}"
    if mismatch.length > mismatch.batches:
        harm = "A schedule that is built on it never ends, and a mean over it is too small."
    else:
        harm = "A trainer that stops after len(loader) batches, as Lightning does, loses the rest."
    return text.finding(
        "length-mismatch",
        real,
        f"{mismatch}: {_method(feed)} is wrong",
        f"{whose}. {harm}",
        text.block(*text.stack([feed.length_at])) if feed.length_at else None,
        fixes=[
            text.fix(
                f"Give {feed.name} a __len__ that returns how many items its __iter__ yields, or "
                "none at all. Where going through them is quick and changes nothing, count them:",
                text.code("def __len__(self):", "    return sum(1 for _ in self)"),
            )
        ],
        culprits=[feed.role.replace(" ", "_")],
        without_workers=feed.is_countable or not real.loader.workers or not real.loader.own_workers,
        _claim=_claim(feed, mismatch),
    )


# A `__getitems__` that returns a sample for each index at times, and fewer at others.


def _dropped(batch: Batch) -> int:
    return batch.samples - (batch.returned or 0)


def short_batch(trace: Trace) -> Finding | None:
    counted = [batch for batch in trace.batches if batch.returned is not None]
    short = [batch for batch in counted if _dropped(batch) > 0]
    some_are_whole = any(_dropped(batch) == 0 for batch in counted)
    # A list of columns has one length whatever was asked for.
    is_columns = len({batch.returned for batch in counted}) == 1
    if not short or not some_are_whole or is_columns:
        return None
    first = min(short, key=lambda batch: batch.place)
    lost = sum(map(_dropped, short))
    asked = sum(batch.samples for batch in counted)
    return text.finding(
        "missing-samples",
        trace,
        f"__getitems__ returned {count(first.returned or 0, 'sample')} for the "
        f"{first.samples} indices {text.listed(first.indices)}",
        f"In all, {lost:,} of {asked:,} samples were dropped.",
        fixes=[
            text.fix(
                "Return one sample for each index, and leave bad records out beforehand:",
                text.code(
                    "dataset = Subset(dataset, [i for i in range(len(dataset)) if is_good(i)])"
                ),
            )
        ],
        indices=list(first.indices),
        worker=text.worker_of(first.place.worker),
        without_workers=True,
        _request=first.request,
    )
