"""Errors that reading catches, after which it gives another record, a stand-in or nothing.

Healthy loaders skip a bad record on purpose, so a few such errors are a caveat, and they fail a
cell only where most reads have one. An error that led to another finding is added to that.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pytest_dataloader.checks import provenance, text
from pytest_dataloader.checks.evidence import NO_SAMPLES, ExtraRuns, Inconclusive
from pytest_dataloader.checks.registry import ComparingCheck
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.codes import COMPARED
from pytest_dataloader.model.places import ErrorInfo
from pytest_dataloader.model.redaction import printable
from pytest_dataloader.model.result import Finding
from pytest_dataloader.model.units import count
from pytest_dataloader.objects import handlers
from pytest_dataloader.protocol.faults import Hidden, TracedFetch
from pytest_dataloader.protocol.programs import Experiment, Pass

#: About this many samples are read again, to learn whether their reads hide errors.
_TRACED_SAMPLES = 256
#: What comes of a read that gives up, gives None, skips a record or gives a blank one. A hang
#: comes of it too, and there the stuck process itself is asked.
_CONSEQUENCES = (
    "dataset-error",
    "collate-error",
    "missing-samples",
    "duplicate-samples",
    "data-mismatch",
    "length-mismatch",
)
FIX_FOR_RETRIES = text.fix(
    "Mend that error. Then count the attempts and begin the `except` block with this, so "
    "that the next such fault shows itself:",
    text.code("if attempt >= 10:", "    raise"),
)


def pytest_dataloader_checks() -> list[ComparingCheck]:
    # Stand-ins and skipped records would mislead the comparisons, so it goes before them.
    return [ComparingCheck("hidden-error", lost_records, order=8, applies=_applies)]


def _applies(real: Trace) -> bool:
    return real.loader.may_hide_errors and not set(real.plan.settings.ignore).issuperset(COMPARED)


class _Reading(NamedTuple):
    """What a traced run has heard."""

    first: Hidden
    lost: int
    reads: int

    @property
    def is_mostly_lost(self) -> bool:
        return 2 * self.lost > self.reads

    def __str__(self) -> str:
        return f"{self.lost:,} of {count(self.reads, 'read')} hid an error"


def lost_records(real: Trace, extra_runs: ExtraRuns, caveats: list[str]) -> Iterator[Finding]:
    reading = _read(real, extra_runs, real.start if real.loader.workers else "main")
    if not reading:
        return
    if not reading.is_mostly_lost:
        caveats.append(_caveat(real, reading))
        return
    found = _finding(real, reading)
    alone = _read(real, extra_runs, "main") if real.loader.workers else reading
    found.without_workers = bool(alone and alone.is_mostly_lost)
    yield found


def _read(real: Trace, extra_runs: ExtraRuns, start: str) -> _Reading | None:
    """Reads the first batches again. None if no record was lost."""
    samples = max((batch.samples for batch in real.batches), default=0)
    batches = max(_TRACED_SAMPLES // max(samples, 1), real.loader.workers, 1)
    batches = min(batches, real.plan.settings.batches or batches)
    experiment = Experiment(trace_errors=True)
    try:
        traced = extra_runs.run([Pass(0)], NO_SAMPLES, experiment, start=start, batches=batches)
    except Inconclusive:
        return None
    # How far the workers have read ahead of the loop is a matter of chance.
    fetches = sorted(traced.all(TracedFetch), key=lambda each: each.place)[:batches]
    places = {each.place for each in fetches}
    heard = [each for each in traced.all(Hidden) if each.instead and each.place in places]
    if not heard:
        return None
    lost = sum(each.lost for each in fetches)
    passed = sum({each.place.worker: each.passed for each in fetches}.values())
    reads = max(sum(each.reads for each in fetches), lost + passed)
    return _Reading(min(heard, key=lambda each: each.place), lost, reads)


def _what_it_did(trace: Trace, hidden: Hidden) -> str:
    assert hidden.instead
    return f"the read of {text.subject(trace, hidden.indices)} {hidden.instead.value}"


def _caveat(real: Trace, reading: _Reading) -> str:
    first = reading.first
    files = f" ({', '.join(first.sample.files)})" if first.sample and first.sample.files else ""
    return printable(
        f"hidden-error: {reading}, and `scan` lists all such records. At "
        f"{text.place(first.handler)}, {_what_it_did(real, first)}{files} after "
        f"{text.headline(first.error)}"
    )


def _finding(real: Trace, reading: _Reading) -> Finding:
    first = reading.first
    return text.finding(
        "hidden-error",
        real,
        f"{reading}, so the loop did not get their records",
        f"This error was caught at {text.place(first.handler)}, and {_what_it_did(real, first)}:",
        text.traceback(first.error),
        provenance.evidence(first.sample),
        fixes=[
            "Mend that error. To see the next such fault at once, begin that `except` block with "
            "`raise`."
        ],
        indices=list(first.indices),
        worker=text.worker_of(first.place.worker),
        **provenance.facts(first.sample),
    )


def may_explain(found: Finding, trace: Trace) -> bool:
    if found.code not in _CONSEQUENCES:
        return False
    frames = found._error.frames if found._error else ()
    # The loop that gave up may be a library's.
    gave_up = found.code == "dataset-error" and any(
        handlers.handlers_at(frame.file, frame.line) for frame in frames[-1:]
    )
    return trace.loader.may_hide_errors or gave_up


def evidence(hidden: Hidden, heading: str) -> list[str]:
    return [f"{heading}, at {text.place(hidden.handler)}:", text.traceback(hidden.error)]


def add_to(found: Finding, trace: Trace, heard: Sequence[Hidden]) -> None:
    """Adds the first error that the finding does not show yet."""
    shown = [_origin(each) for each in found._error.chain()] if found._error else []
    new = [each for each in heard if _origin(each.error) not in shown]
    if found.code == "dataset-error":
        new = [each for each in new if set(map(repr, each.indices)) & set(map(repr, found.indices))]
    if not new:
        return
    first = min(new, key=lambda each: (not each.instead, each.place))
    heading = f"This may be the cause: reading {text.subject(trace, first.indices)} hid an error"
    found.evidence += evidence(first, heading)


def _origin(error: ErrorInfo) -> tuple[object, ...]:
    return error.type, error.frames[-1:]
