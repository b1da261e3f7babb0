"""A loader that keeps one iterator for all its epochs, and so shuffles one epoch behind.

Its workers prefetch past an epoch's end. The sampler then draws the next order before the loop has
called `set_epoch`, and the second epoch repeats the first.
"""

from __future__ import annotations

from collections.abc import Iterator

from pytest_dataloader.checks import evidence, text
from pytest_dataloader.checks.ranks import shuffle
from pytest_dataloader.checks.registry import ComparingCheck
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.protocol.programs import Experiment, Pass

_WHY = (
    "The loader keeps one iterator for all epochs. Its prefetch begins the sampler's next pass "
    "before the loop calls set_epoch, so each order is one epoch behind."
)
_FIX = text.fix(
    "Let a plain DataLoader keep the workers, since it begins the sampler anew in each epoch:",
    text.code("DataLoader(dataset, sampler=sampler, num_workers=2, persistent_workers=True)"),
)


def pytest_dataloader_checks() -> list[ComparingCheck]:
    return [ComparingCheck("frozen-shuffle", one_epoch_behind, order=14, applies=_applies)]


def _applies(real: Trace) -> bool:
    info, passes = real.loader, real.own_passes
    is_whole = len(passes) > 1 and passes[0].is_whole
    return is_whole and info.is_endless and bool(info.workers and info.sampling.takes_epoch)


def one_epoch_behind(
    real: Trace, extra_runs: evidence.ExtraRuns, caveats: list[str]
) -> Iterator[Finding]:
    if not (extra_runs.has_before_epoch and (found := shuffle.of_sampler(real, [0, 1]))):
        return
    alone = extra_runs.run([Pass(0), Pass(1)], evidence.NO_SAMPLES, Experiment())
    if evidence.shuffles(alone):
        found.headline = f"{found.culprits[0]} repeats the first epoch's order in the second"
        found.evidence.append(_WHY)
        found.fixes, found.without_workers = [_FIX], False
        found._no_script = "it needs the loader's own class and its workers"
        yield found
