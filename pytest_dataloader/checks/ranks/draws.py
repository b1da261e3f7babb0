"""Random draws that are the same on every rank.

The plugin seeds all ranks alike, so draws that agree may be its own doing. Only those count that
still agree when the ranks are seeded apart, and that decide a field's content and not its order.
"""

from __future__ import annotations

import itertools
from dataclasses import replace

from pytest_dataloader.checks import evidence, text
from pytest_dataloader.checks.data import stream_draws
from pytest_dataloader.checks.data.stream_runs import StreamRuns
from pytest_dataloader.checks.ranks import fixes
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.protocol.programs import Experiment, Pass, Record, Replay

#: The generators are read during each process's first few fetches.
_FETCHES = 3


def check(real: Trace, extra_runs: evidence.ExtraRuns, caveats: list[str]) -> Finding | None:
    generators = _in_step(real)
    if extra_runs.is_built:
        # In training each rank would build its own, and nothing shows how that would be seeded.
        generators = list(filter(evidence.is_global, generators))
    if not generators:
        return None
    generators = _still_in_step(real, extra_runs, generators, fresh=False)
    if real.trainer == "fork" and not all(map(evidence.is_global, generators)):
        # Forked ranks share a generator that a module made when the test process imported it.
        generators = _still_in_step(real, extra_runs, generators, fresh=True)
    if not generators or not (field := _drawn_field(real, extra_runs, generators)):
        return None
    culprits = [
        f"the seed of {path.strip('<>')}" if evidence.is_global(path) else path
        for path in generators
    ]
    return text.finding(
        "duplicate-randomness",
        real,
        f"the ranks draw the same random numbers from {text.first_few(culprits)}",
        f"It is in the same state on each rank after every batch, and it decides {field}. That "
        "stays so when the ranks begin with different seeds, so the code itself seeds them alike.",
        fixes=fixes.for_draws(generators),
        notes=fixes.notes_on_draws(real),
        culprits=culprits,
        rank=None,
        _may_be_meant=True,
        _field=field,
        _generators=generators,
    )


def _in_step(trace: Trace) -> list[str]:
    """The generators that draw alike in two processes of different ranks."""
    histories = [evidence.histories(rank, 0) for rank in trace.group]
    found = [
        path
        for one, other in itertools.combinations(histories, 2)
        for path in one
        for pair in itertools.product(one[path].values(), other.get(path, {}).values())
        if stream_draws.draw_alike(*pair)
    ]
    return list(dict.fromkeys(found))


def _still_in_step(
    real: Trace, extra_runs: evidence.ExtraRuns, generators: list[str], *, fresh: bool
) -> list[str]:
    workers = real.loader.workers
    apart = extra_runs.run_group(
        Replay((Pass(0),), Record(0, 0), Experiment(seeds_apart=True)),
        start=real.way_of_loading,
        batches=_FETCHES * max(1, workers),
        fresh=fresh,
    )
    return [path for path in _in_step(apart) if path in generators]


def _drawn_field(real: Trace, extra_runs: evidence.ExtraRuns, generators: list[str]) -> str | None:
    if real.loader.stream:
        return stream_draws.drawn_field(StreamRuns(real, extra_runs), generators)
    fetches = evidence.fetches(real, 0)
    passes = [Pass(0, tuple(evidence.request_for(real, fetch) for fetch in fetches))]
    record = replace(evidence.RECORD_ALL, batches=real.loader.custom_collate)
    same = Experiment(real.loader.generators)
    first, again, disturbed = (
        extra_runs.run(passes, record, experiment)
        for experiment in (same, same, replace(same, disturb=tuple(generators)))
    )
    noise = evidence.differences_in_epoch(first, again, 0)
    changed = evidence.differences_in_epoch(first, disturbed, 0)
    drawn = (name for name, places in changed.items() if len(places) >= evidence.FEWEST)
    return next((name for name in drawn if name not in noise), None)
