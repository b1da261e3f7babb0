"""A dataset that changes its own data as it is read, so that its second epoch is not its first.

Workers that start anew in each epoch hide this, since each gets a fresh copy. So it is looked for
where one copy lives on: with no workers, with persistent ones, or in memory that workers share.
Where they do hide it, the check that compares epochs would blame them, and so that one asks `find`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from pytest_dataloader.checks import evidence, text
from pytest_dataloader.checks.registry import on_extra_runs
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Claim, Finding
from pytest_dataloader.protocol.programs import Experiment, Pass, Record, Request

_RECORD = Record(indexed=64, streamed=0, attributes=True)
#: Attributes of these types hold data. A counter or a flag may rightly change as samples are read.
_DATA = ("ndarray", "memmap", "Tensor", "list", "tuple", "dict", "OrderedDict", "defaultdict")
_HIDDEN = (
    "This cell's workers hide it, since each epoch gives them a fresh copy. It shows with no "
    "workers, with persistent ones, and when one worker reads a record twice."
)
_SAME_TWICE = Claim(
    lines=("first, second = (sorted(sum(epoch, [])) for epoch in load(args.workers)[:2])",),
    condition="first == second",
    message="reading changes the data",
)


def _is_read_again(real: Trace) -> bool:
    if real.loader.stream or real.plan.settings.epochs == 1:
        return False
    return not real.loader.workers or real.loader.persistent or _drifts(real)


def _drifts(real: Trace) -> bool:
    """Whether a sample differs between two epochs though nothing was drawn.

    New workers see their forerunners' writes to a shared tensor, and spawn shares every tensor.
    """
    first, second = (evidence.by_index(real, epoch) for epoch in (0, 1))
    differs = any(second.get(index, sample) != sample for index, sample in first.items())
    return differs and not evidence.moved(real)


def _first_requests(real: Trace) -> tuple[Request, ...]:
    """The run's first batches, up to one that repeats an index."""
    own = [batch for batch in real.batches if batch.place.loader == real.current]
    requests: list[Request] = []
    seen: set[str] = set()
    for batch in sorted(own, key=lambda each: each.place):
        indices = set(map(repr, batch.indices))
        if batch.request is None or seen & indices or len(seen) >= _RECORD.indexed:
            break
        requests.append(batch.request)
        seen |= indices
    return tuple(requests)


def _changed_data(run: Trace) -> list[str]:
    """The attributes that hold other data at the start of the second pass than at the first."""
    if len(run.attributes) < 2:
        return []
    before, after = run.attributes[:2]
    return [
        path
        for path, digest in before.digests.items()
        if after.digests.get(path, digest) != digest and before.shown[path] in _DATA
    ]


@on_extra_runs(10, "dataset-mutated", applies=_is_read_again)
def reading_changes_data(
    real: Trace, extra_runs: evidence.ExtraRuns, caveats: list[str]
) -> Iterator[Finding | None]:
    yield find(real, extra_runs)


def find(real: Trace, extra_runs: evidence.ExtraRuns) -> Finding | None:
    if not (order := _first_requests(real)):
        return None
    # One epoch and one seed for both passes, so that only the reading itself lies between them.
    once = Pass(epoch=0, order=order, seed=real.plan.settings.seed)
    twice = extra_runs.run([once, once], _RECORD, Experiment())
    first, second = (evidence.samples_of(twice, number) for number in (0, 1))
    paths, differing = _changed_data(twice), evidence.differences(first, second)
    if not (paths and differing):
        return None
    # A field that also differs in a run with other random numbers is noise, or the time.
    reseeded = replace(once, seed=real.plan.settings.seed + evidence.OTHER_SEED)
    other = extra_runs.run([reseeded], _RECORD, Experiment(perturb=True))
    noise = evidence.differences(first, evidence.samples_of(other, 0))
    indices = [index for fetch in evidence.fetches(twice, 0) for index in fetch.indices]
    for field, positions in differing.items():
        at = positions[0]
        # A lone number may be a count of reads, which a list or a dict keeps for each sample.
        is_number = field in first[at] and first[at][field].kind == "number"
        if field not in noise and not is_number:
            readings = [evidence.show(samples[at], [field]) for samples in (first, second)]
            return _finding(real, paths, indices[at], field, readings)
    return None


def _finding(
    real: Trace, paths: list[str], index: object, field: str, readings: list[str]
) -> Finding:
    return text.finding(
        "dataset-mutated",
        real,
        f"reading changes {text.first_few(paths)}, so dataset[{index!r}] differs the second time",
        text.block(f"first read   {readings[0]}", f"second read  {readings[1]}"),
        None if _is_read_again(real) else _HIDDEN,
        "Fix: Indexing gives the stored object, or a view of it, and -= or a method such as "
        "div_() then writes to that. Copy the record before changing it:",
        text.code("record = copy.deepcopy(record)"),
        indices=[index],
        culprits=paths,
        without_workers=True,
        _field=field,
        _claim=_SAME_TWICE,
    )
