"""A sampler or a stream that its first pass uses up, so that later epochs are empty or short.

An epoch may also be empty on purpose, or because something outside has run dry. So an extra run
must show that iterating alone brings it about.
"""

from __future__ import annotations

from collections.abc import Iterator

from pytest_dataloader.checks import text
from pytest_dataloader.checks.evidence import FEWEST, NO_SAMPLES, OTHER_SEED, ExtraRuns
from pytest_dataloader.checks.registry import ComparingCheck
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Claim, Finding
from pytest_dataloader.model.units import count
from pytest_dataloader.protocol.programs import Experiment, Pass
from pytest_dataloader.protocol.progress import Counted, Feed

#: A second epoch is short if it has at most this share of the first one's batches.
_SHORTER = 0.75
_REQUESTS = "(loader.sampler if loader.batch_sampler is None else loader.batch_sampler)"
_FOR_A_SAMPLER = text.fix(
    "A generator, or any other iterator, can be read only once. Give the loader an object "
    "whose __iter__ begins anew each time. This makes one of a function, as in "
    "Repeatable(lambda: make_batches(data)):",
    text.code(
        "class Repeatable:",
        "    def __init__(self, make):",
        "        self.make = make",
        "",
        "    def __iter__(self):",
        "        return iter(self.make())",
    ),
)
_FOR_THE_REST = (
    "An iterator, an open file or a position is kept from one pass to the next. Make it "
    "inside __iter__, so that each epoch has its own, and take nothing out of the stored data."
)


def pytest_dataloader_checks() -> list[ComparingCheck]:
    return [ComparingCheck("missing-samples", used_up, order=40, applies=_may_be_used_up)]


def _empty_epoch(run: Trace) -> int | None:
    """The first that gave nothing, in a run whose first did give something."""
    passes = run.own_passes
    if not (passes and passes[0].batches):
        return None
    empty = (number for number, done in enumerate(passes) if done.is_whole and not done.batches)
    return next(empty, None)


def _is_shorter(run: Trace) -> bool:
    """Whether the second epoch has lost more than a random length would."""
    first, second, *_ = [*run.own_passes, None, None]
    if not (first and second and first.is_whole and second.is_whole):
        return False
    return 0 < second.batches <= min(_SHORTER * first.batches, first.batches - FEWEST)


def _own_sampler(real: Trace) -> Feed | None:
    feed = real.loader.feed
    return feed if feed and "sampler" in feed.role else None


def _may_be_used_up(real: Trace) -> bool:
    passes = real.own_passes
    # After a cut the next epoch reads on from there, and so is not empty.
    is_hidden = len(passes) > 1 and passes[0].cut_short and _own_sampler(real) is not None
    return is_hidden or _empty_epoch(real) is not None or _is_shorter(real)


def used_up(real: Trace, extra_runs: ExtraRuns, caveats: list[str]) -> Iterator[Finding]:
    epoch, sampler = _empty_epoch(real), _own_sampler(real)
    if sampler and (requests := _requests_before_it_is_empty(extra_runs)):
        yield _finding(real, f"the {sampler.role} ({sampler.name})", requests, 1, _REQUESTS)
    elif epoch is None:
        yield from _shortened(real, extra_runs, caveats) if _is_shorter(real) else ()
    elif _iterating_empties_it(real, epoch, extra_runs):
        yield _finding(real, _holder(real), real.own_passes[0].batches, epoch, "{batches}")
    else:
        caveats.append(f"the loader gave no batch in epoch {epoch}")


def _shortened(real: Trace, extra_runs: ExtraRuns, caveats: list[str]) -> Iterator[Finding]:
    """A sampler may leave samples out as training goes on, so only a stream can be at fault."""
    first, second = (done.batches for done in real.own_passes[:2])
    seeds = [real.plan.settings.seed + turn * OTHER_SEED for turn in (1, 2)]
    passes, batches = [Pass(0, seed=seed) for seed in seeds], real.plan.settings.batches
    if not real.loader.stream:
        caveats.append(
            f"epoch 1 has only {second:,} of epoch 0's {first:,} batches (missing-samples)"
        )
        return
    again = extra_runs.run(
        passes, NO_SAMPLES, Experiment(), start=real.way_of_loading, batches=batches
    )
    if _is_shorter(again) and again.own_passes[0].batches == first:
        yield text.finding(
            "missing-samples",
            real,
            f"{_holder(real)} is partly used up, so epoch 1 is shorter and ends with no error",
            f"Epoch 0 has {first:,} batches, and epoch 1 has {second:,}.",
            fixes=[_FOR_THE_REST],
            _may_be_meant=True,
            _claim=Claim(
                lines=("batches = load(args.workers)",),
                condition="batches[1] >= batches[0]",
                message="a later epoch is shorter",
                measure="sum(1 for _ in {batches})",
            ),
        )


def _requests_before_it_is_empty(extra_runs: ExtraRuns) -> int | None:
    # `before_epoch` may empty a sampler on purpose, and it may fill one again. So the sampler must
    # be empty without it, and also after it.
    passes = [Pass(0), Pass(0), Pass(1)]
    run = extra_runs.run(passes, NO_SAMPLES, Experiment(count_requests=True))
    first, *later = (each.requests for each in run.all(Counted))
    return first if later == [0, 0] else None


def _iterating_empties_it(real: Trace, epoch: int, extra_runs: ExtraRuns) -> bool:
    """The same epochs, with no training step, and with no `before_epoch` after the first."""
    passes = [Pass(0)] * (epoch + 1) if extra_runs.has_before_epoch else []
    batches = real.plan.settings.batches
    run = extra_runs.run(
        passes, NO_SAMPLES, Experiment(), start=real.way_of_loading, batches=batches
    )
    return _empty_epoch(run) == epoch


def _holder(real: Trace) -> str:
    feed = real.loader.feed
    if feed and feed.role in ("dataset", "loader"):
        return f"the {feed.role} ({feed.name})"
    return "the dataset"


def _finding(real: Trace, holder: str, batches: int, epoch: int, iterated: str) -> Finding:
    is_sampler = iterated == _REQUESTS
    claim = Claim(
        lines=("batches = load(args.workers)",),
        condition="all(batches)",
        message="a later epoch is empty",
        measure=f"sum(1 for _ in {iterated})",
    )
    return text.finding(
        "missing-samples",
        real,
        f"{holder} is used up, so epoch {epoch} is empty and ends with no error",
        f"Epoch 0 has {count(batches, 'batch', 'batches')}, and epoch {epoch} has none.",
        fixes=[_FOR_A_SAMPLER if is_sampler else _FOR_THE_REST],
        without_workers=True,
        _may_be_meant=not is_sampler,
        _claim=claim,
    )
