"""Samples that lie in one buffer, so that reading the next one writes over those before it.

A constant, a cached record or overlapping windows are shared too. So an extra run must show a
sample that changes between its return and its batch's collation.
"""

from __future__ import annotations

from collections.abc import Iterator

from pytest_dataloader.checks import text
from pytest_dataloader.checks.evidence import NO_SAMPLES, ExtraRuns
from pytest_dataloader.checks.registry import on_extra_runs
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Claim, Finding
from pytest_dataloader.protocol.aliases import Overlap, Overwritten
from pytest_dataloader.protocol.programs import Experiment, Pass

_COPIES = {"tensor": "{}.clone()", "array": "{}.copy()", "object": "copy.deepcopy({})"}
_OVERWRITTEN = """\
def overwritten(samples):
    kept = [(sample, pickle.dumps({part})) for sample in samples]
    return sum(pickle.dumps({part}) != returned for sample, returned in kept)"""
_FIRST_BATCH = "map(loader.dataset.__getitem__, [*loader.batch_sampler][0])"


def _overlaps(real: Trace) -> list[Overlap]:
    own = (each for each in real.overlaps if each.place.loader == real.current)
    return sorted(own, key=lambda each: each.place)


@on_extra_runs(15, "aliased-samples", applies=lambda real: bool(_overlaps(real)))
def written_over(real: Trace, extra_runs: ExtraRuns, caveats: list[str]) -> Iterator[Finding]:
    overlap = _overlaps(real)[0]
    run = _read_twice(real, overlap, extra_runs, "main")
    needs_workers = bool(real.loader.workers) and not run.overlaps
    if needs_workers:
        # The buffer may be one that `worker_init_fn` makes.
        run = _read_twice(real, overlap, extra_runs, real.start)
    if change := next((each for each in run.overwritten if _is_data(each, run)), None):
        yield _finding(real, overlap, change, needs_workers)


def _read_twice(real: Trace, overlap: Overlap, extra_runs: ExtraRuns, start: str) -> Trace:
    order = None if overlap.request is None else (overlap.request,)
    once = Pass(0, order, real.plan.settings.seed)
    batches = (overlap.place.fetch + 1) * (1 if start == "main" else real.loader.workers)
    experiment = Experiment(watch_overwrites=True)
    return extra_runs.run([once, once], NO_SAMPLES, experiment, start=start, batches=batches)


def _is_data(change: Overwritten, run: Trace) -> bool:
    """Samples may share a count of reads or a log. Those go on in the second pass, and data not.

    An array is taken for data at once, since noise would also differ the second time.
    """
    if change.returned.kind == "array" and change.form != "object":
        return True
    return any(
        other.place.epoch != change.place.epoch
        and (other.index, other.field) == (change.index, change.field)
        and other.returned.digest == change.returned.digest
        for other in run.overwritten
    )


def _claim(real: Trace, overlap: Overlap, change: Overwritten) -> Claim:
    samples = _FIRST_BATCH
    if real.loader.stream:
        samples = f"islice(loader.dataset, {(overlap.place.fetch + 1) * overlap.samples})"
    return Claim(
        lines=(),
        condition="not any(load(args.workers))",
        message="reading a sample changes an earlier one",
        measure=f"overwritten({samples})",
        helpers=(_OVERWRITTEN.replace("{part}", change.part),),
        imports=("import pickle", *["from itertools import islice"] * real.loader.stream),
    )


def _finding(real: Trace, overlap: Overlap, change: Overwritten, needs_workers: bool) -> Finding:
    subject = text.subject(real, [change.index])
    where = f", which lies in {change.holder}" if change.holder else ""
    later = f"{change.field} = {change.later.shown}" if change.later else f"no {change.field}"
    copy = _COPIES[change.form].format("value")
    return text.finding(
        "aliased-samples",
        real,
        f"the samples of a batch share {change.part}{where}, so later reads write over {subject}",
        text.block(
            f"as returned  {change.field} = {change.returned.shown}", f"as collated  {later}"
        ),
        "All samples of a batch are read before any is collated, so the batch holds the last "
        "one's values in place of the others'.",
        f"Fix: Give each sample a new {change.form}, or hand over a copy of this one:",
        text.code(f"value = {copy}"),
        indices=[change.index],
        culprits=[change.holder] if change.holder else [],
        without_workers=not needs_workers,
        _field=change.field,
        _claim=_claim(real, overlap, change),
    )
