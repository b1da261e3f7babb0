"""Samples that lie in one buffer, so that reading the next one writes over those before it.

A constant, a cached record or overlapping windows are shared too. So an extra run must show a
sample that changes between its return and its batch's collation. A buffer that whole batches share
is sound with no workers, since the loop is done with each before the next is read.
"""

from __future__ import annotations

from collections.abc import Iterator

from pytest_dataloader.checks import text
from pytest_dataloader.checks.evidence import NO_SAMPLES, ExtraRuns
from pytest_dataloader.checks.registry import ComparingCheck
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Claim, Finding
from pytest_dataloader.protocol.programs import Experiment, Pass
from pytest_dataloader.protocol.samples import Overlap, Overwritten

#: The first samples may be alike, as sorted labels are, so about this many are read again.
_SAMPLES = 64
_COPIES = {"tensor": "value.clone()", "array": "value.copy()", "object": "copy.deepcopy(value)"}
_OVERWRITTEN = """\
def overwritten(samples):
    kept = [(sample, pickle.dumps({part})) for sample in samples]
    return sum(pickle.dumps({part}) != returned for sample, returned in kept)"""
_NONE_REPEATED = Claim(
    lines=("got, alone = (load(n)[0] for n in (args.workers, 0))",),
    condition="len(set(got)) >= len(set(alone))",
    message="a worker wrote over a batch that was on its way",
)
_BY_INDEX = """\
def any_overwritten(loader):
    batches = islice(loader.batch_sampler, 64)
    return any(overwritten(map(loader.dataset.__getitem__, batch)) for batch in batches)"""


def pytest_dataloader_checks() -> list[ComparingCheck]:
    return [
        ComparingCheck(
            "aliased-samples", written_over, order=15, applies=lambda real: bool(_overlaps(real))
        ),
        ComparingCheck(
            "aliased-samples",
            written_over_in_the_queue,
            order=16,
            applies=_reads_ahead_into_a_buffer,
        ),
    ]


def _overlaps(run: Trace, of_batches: bool = False) -> list[Overlap]:
    own = (each for each in run.all(Overlap) if each.place.loader == run.current)
    chosen = (each for each in own if each.of_batches == of_batches)
    return sorted(chosen, key=lambda each: each.place)


def written_over(real: Trace, extra_runs: ExtraRuns, caveats: list[str]) -> Iterator[Finding]:
    overlap = _overlaps(real)[0]
    run = _read_twice(real, overlap, extra_runs, "main")
    needs_workers = bool(real.loader.workers) and not run.has(Overlap)
    if needs_workers:
        # The buffer may be one that `worker_init_fn` makes.
        run = _read_twice(real, overlap, extra_runs, real.start)
    changes = (each for each in run.all(Overwritten) if not _is_of_a_batch(each))
    if change := next((each for each in changes if _is_data(each, run)), None):
        yield _finding(real, overlap, change, needs_workers)


def _reads_ahead_into_a_buffer(real: Trace) -> bool:
    # With a prefetch of one, an array has been copied out before the next fetch begins.
    return bool(_overlaps(real, of_batches=True)) and real.loader.prefetch != 1


def written_over_in_the_queue(
    real: Trace, extra_runs: ExtraRuns, caveats: list[str]
) -> Iterator[Finding]:
    run = _read_twice(real, _overlaps(real, of_batches=True)[0], extra_runs, "main")
    changes = (each for each in run.all(Overwritten) if _is_of_a_batch(each))
    if change := next((each for each in changes if _is_data(each, run)), None):
        yield _finding_for_batches(real, change)


def _is_of_a_batch(change: Overwritten) -> bool:
    return change.field.startswith("batch")


def _read_twice(real: Trace, overlap: Overlap, extra_runs: ExtraRuns, start: str) -> Trace:
    batches = max(_SAMPLES // max(overlap.samples, 1), 2)
    batches = min(batches, real.plan.settings.batches or batches)
    own = (batch for batch in real.batches if batch.place.loader == real.current)
    in_order = sorted(own, key=lambda batch: batch.place)
    requests = [batch.request for batch in in_order if batch.request is not None]
    once = Pass(0, tuple(requests[:batches]) or None, real.plan.settings.seed)
    experiment = Experiment(watch_overwrites=True)
    return extra_runs.run([once, once], NO_SAMPLES, experiment, start=start, batches=batches)


def _is_data(change: Overwritten, run: Trace) -> bool:
    """Samples may share a count of reads or a log. Those go on in the second pass, and data not.

    An array is taken for data at once, since noise would also differ the second time.
    """
    if change.is_array:
        return True
    return any(
        other.place.epoch != change.place.epoch
        and (other.index, other.field) == (change.index, change.field)
        and other.returned.digest == change.returned.digest
        for other in run.all(Overwritten)
    )


def _claim(real: Trace, overlap: Overlap, change: Overwritten) -> Claim:
    helpers = [_OVERWRITTEN.replace("{part}", change.part)]
    if real.loader.stream:
        samples = (change.place.fetch + 1) * overlap.samples
        measure = f"overwritten(islice(loader.dataset, {samples}))"
    else:
        measure = "any_overwritten(loader)"
        helpers.append(_BY_INDEX)
    return Claim(
        lines=(),
        condition="not any(load(args.workers))",
        message="reading a sample changes an earlier one",
        measure=measure,
        helpers=tuple(helpers),
        imports=("import pickle", "from itertools import islice"),
    )


def _where(change: Overwritten) -> str:
    return f"{change.part}, which lies in {change.holder}" if change.holder else change.part


def _before_and_after(change: Overwritten, when: str) -> str:
    later = f"no {change.field}"
    if change.later:
        later = f"{change.field} = {change.later.shown_beside(change.returned)}"
    first = f"as returned  {change.field} = {change.returned.shown_beside(change.later)}"
    return text.block(first, f"{when:<11}  {later}")


def _fix(change: Overwritten, whole: str) -> str:
    copy = _COPIES[change.form]
    if whole == "batch" and change.form == "tensor":
        # torch may have made that tensor of the dataset's array.
        copy = "torch.as_tensor(value).clone()"
    return text.fix(
        f"Give each {whole} a new {change.form}, or hand over a copy of this one:",
        text.code(f"value = {copy}"),
    )


def _finding(real: Trace, overlap: Overlap, change: Overwritten, needs_workers: bool) -> Finding:
    subject = text.subject(real, [change.index])
    return text.finding(
        "aliased-samples",
        real,
        f"the samples of a batch share {_where(change)}, so later reads write over {subject}",
        _before_and_after(change, "as collated"),
        "All samples of a batch are read before any is collated, so the batch holds the last "
        "one's values in place of the others'.",
        fixes=[_fix(change, "sample")],
        indices=[change.index],
        culprits=[change.holder] if change.holder else [],
        without_workers=not needs_workers,
        _field=change.field,
        _claim=_claim(real, overlap, change),
    )


def _finding_for_batches(real: Trace, change: Overwritten) -> Finding:
    return text.finding(
        "aliased-samples",
        real,
        f"a worker's batches share {_where(change)}, so each fetch writes over the one before",
        _before_and_after(change, "after next"),
        "A worker reads ahead while its last batch is still waiting to be sent, or is in shared "
        "memory. So the loop gets some batches twice, and others never.",
        fixes=[_fix(change, "batch")],
        culprits=[change.holder] if change.holder else [],
        without_workers=False,
        _field=change.field,
        _claim=_NONE_REPEATED,
    )
