"""Profiles one loader, in three kinds of run.

a short run with taps: names any fault, and measures what a batch and a worker need
  -> a run with no taps: times each setting that fits, and then the parts of a batch
  -> a check of the setting to use, under the limits, since a faster loader must still be right
"""

from __future__ import annotations

import shutil
from dataclasses import replace

import psutil

from pytest_dataloader.checks import text
from pytest_dataloader.checks.resources.demand import Demand
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.features.profile.messages import Breakdown, Room, Timings, Tune
from pytest_dataloader.features.profile.result import Profile, Split, Trial
from pytest_dataloader.features.sizing.measurements import SizingRuns
from pytest_dataloader.model.cell import MAIN, Cell, cells_of, why_unavailable
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.result import LoaderFailure
from pytest_dataloader.model.settings import Settings
from pytest_dataloader.model.units import count, show_size
from pytest_dataloader.protocol.job import Job
from pytest_dataloader.protocol.plan import Plan
from pytest_dataloader.protocol.progress import Answer, Doing
from pytest_dataloader.runner import attempt
from pytest_dataloader.runner.caller import Caller
from pytest_dataloader.runner.cell import examine
from pytest_dataloader.runner.launchers.fresh import CannotStart
from pytest_dataloader.system import cgroups
from pytest_dataloader.system.shm import SHM

#: Batches for the first run, and for the check besides those in flight.
_SHORT_RUN = 8
#: A setting with fewer batches in flight is chosen if its step takes at most this much longer.
_AS_GOOD = 1.03
#: Persistent workers are advised if start-up takes this share of an epoch.
_WORTH_PERSISTING = 0.1
_NO_ROOM = ("shm-exhausted", "memory-limit")
#: Slow samples are the bottleneck if they make up this share of the work.
_OUTLIERS_SHARE = 0.25


def profile(job: Job, settings: Settings, seconds: float, step: float, caller: Caller) -> Profile:
    """Raises `LoaderFailure` if the loader fails as it is."""
    cell = _only_cell(settings)
    first = SizingRuns.of(job, settings, caller).metered(cell, _SHORT_RUN)
    caveats = []
    if len(first.loaders) > 1:
        caveats.append("the source gives several loaders, and only the first was timed")
    program = Tune(_room(first, settings, caveats), seconds, step)
    timings = _time(job, cell, settings, program, caller)
    trials = sorted(timings.trials, key=lambda each: (each.workers, each.prefetch or 0))
    made = Profile(first.start, cgroups.usable_cores(), step, trials, present=timings.trials[0])
    made.caveats = [*caveats, *timings.caveats]
    _explain(made, timings)
    _choose(made, job, cell, settings, caller.quietly())
    _add_gain(made, timings)
    return made


def _only_cell(settings: Settings) -> Cell:
    starts = settings.start if settings.start_is_given else ("fork",)
    cells = cells_of(replace(settings, start=starts, workers=None, prefetch=None))
    if len(cells) > 1 or cells == [MAIN]:
        raise UsageError("--start: give one of fork, spawn and forkserver")
    if why := why_unavailable(cells[0]):
        raise UsageError(why)
    return cells[0]


def _room(first: Trace, settings: Settings, caveats: list[str]) -> Room:
    demand = Demand.of(first)
    memory_here = min(psutil.virtual_memory().available, cgroups.memory_limit() or 2**63)
    shm_here = shutil.disk_usage(SHM).free or memory_here
    for name, here in (("shm", shm_here), ("memory", memory_here)):
        if (getattr(settings, name) or 0) > here:
            caveats.append(f"--{name} was taken as {show_size(here)}, which is what is free here")
    processes = dict(first.memory_peak.processes) if first.memory_peak else {}
    return Room(
        shm_limit=min(settings.shm or shm_here, shm_here),
        memory_limit=min(settings.memory or memory_here, memory_here),
        # From the second epoch on, forked workers keep one more batch alive.
        shm_base=demand.base + demand.beside + demand.most * (demand.held + 1),
        batch=demand.most,
        trainer_memory=processes.pop(-1, 0),
        worker_memory=max(processes.values(), default=0),
    )


def _time(job: Job, cell: Cell, settings: Settings, program: Tune, caller: Caller) -> Timings:
    unlimited = replace(settings, shm=None, memory=None)
    try:
        trace = attempt.run_fresh(job, Plan(cell, unlimited, program=program), caller)
    except CannotStart as obstacle:
        raise UsageError(f"the loader could not be timed: {obstacle}") from None
    if trace.refusal:
        raise UsageError(trace.refusal)
    if trace.finished:
        timings: Timings = trace.all(Answer)[-1].value
        return timings
    # A run with no taps knows only what the loop saw, so the same batches are read with them.
    again = replace(unlimited, batches=trace.delivered + _SHORT_RUN)
    result = examine(job, cell, replace(again, unset=()), caller.quietly()).result
    if result.findings:
        raise LoaderFailure(result)
    doing = trace.last(Doing) or Doing("building the loader")
    raise UsageError(
        f"{doing.words} ended with {text.surfaced(trace)}; look for the "
        "cause with `check --workers N --batches all`, or name other --workers"
    )


def _explain(made: Profile, timings: Timings) -> None:
    if not (sums := timings.breakdown) or not sums.batches:
        return
    made.split = split_of(timings, sums)
    made.bottleneck, made.cause = _name_bottleneck(timings, sums, made.split)
    made.lines, made.threads = sums.lines, sums.threads
    made.typical_sample, made.slow_samples = sums.typical_sample, sums.slow_samples


def _step_time(made: Profile, trial: Trial) -> float:
    assert trial.wait is not None
    return made.step + trial.wait


def _cheapest_of_the_fastest(made: Profile) -> Trial | None:
    timed = [each for each in made.trials if each.wait is not None]
    fastest = min((_step_time(made, each) for each in timed), default=0.0)
    good = [each for each in timed if _step_time(made, each) <= _AS_GOOD * fastest]
    return min(good, key=lambda each: (each.workers, each.prefetch or 0), default=None)


def _choose(made: Profile, job: Job, cell: Cell, settings: Settings, caller: Caller) -> None:
    """What a setting needs was only worked out, so one that turns out not to fit is struck off."""
    while best := _cheapest_of_the_fastest(made):
        chosen = replace(cell, workers=best.workers, prefetch=best.prefetch)
        in_flight = best.workers * (best.prefetch or 0) + settings.held
        short = replace(settings, batches=in_flight + _SHORT_RUN, spawn="warm")
        findings = examine(
            job, chosen if best.workers else MAIN, replace(short, unset=()), caller
        ).result.findings
        if not any(each.code in _NO_ROOM for each in findings):
            made.best, made.faults = best, [each.text for each in findings]
            return
        failed = Trial(best.workers, best.prefetch, best.shm, best.memory)
        made.trials[made.trials.index(best)] = replace(failed, obstacle=findings[0].code)


def _add_gain(made: Profile, timings: Timings) -> None:
    if not (best := made.best):
        return
    if made.present.wait is not None:
        made.gain = _step_time(made, made.present) / _step_time(made, best)
    if timings.epoch_batches and best.start_up and not timings.persistent:
        epoch = timings.epoch_batches * _step_time(made, best)
        made.persist = best.start_up > _WORTH_PERSISTING * epoch


# Names what takes most of a loader's time.


def split_of(timings: Timings, sums: Breakdown) -> Split:
    with_workers = [each for each in timings.trials if each.workers and each.start_up is not None]
    start_up = 0.0
    if with_workers and timings.epoch_batches and not timings.persistent:
        # That is the loader's own setting, unless it has no workers.
        start_up = (with_workers[0].start_up or 0.0) / timings.epoch_batches
    parts = (sums.sampler, sums.fetch, sums.collate, sums.transfer)
    sampler, fetch, collate, transfer = (part / sums.batches for part in parts)
    return Split(sampler, fetch, collate, transfer, start_up)


def _name_bottleneck(timings: Timings, sums: Breakdown, split: Split) -> tuple[str, str]:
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
    if 2 * sums.bare_copy > min(moving, sums.quickest_move):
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
