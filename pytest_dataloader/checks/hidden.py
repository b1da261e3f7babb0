"""Words the errors that reading caught and hid: in the finding that they led to, or as a caveat.

Such an error is no finding, since healthy loaders skip a bad record on purpose. The runner asks
here whether one is worth an extra run, and then has what that run heard put into words.
"""

from __future__ import annotations

from collections.abc import Sequence

from pytest_dataloader.checks import text
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.places import ErrorInfo
from pytest_dataloader.model.result import Finding
from pytest_dataloader.model.units import count
from pytest_dataloader.objects import handlers
from pytest_dataloader.protocol.faults import Hidden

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
FIX_FOR_RETRIES = (
    "Fix: Mend that error. Then count the attempts and begin the `except` block with this, so "
    "that the next such fault shows itself:",
    text.code("if attempt >= 10:", "    raise"),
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
    """Puts the first error that the finding does not show yet before its fix."""
    shown = [_origin(each) for each in found._error.chain()] if found._error else []
    new = [each for each in heard if _origin(each.error) not in shown]
    if found.code == "dataset-error":
        new = [each for each in new if set(map(repr, each.indices)) & set(map(repr, found.indices))]
    if not new:
        return
    first = min(new, key=lambda each: each.place)
    heading = f"This may be the cause: reading {text.subject(trace, first.indices)} hid an error"
    found.text, _, fix = found.text.partition("\n\nFix: ")
    text.add(found, *evidence(first, heading))
    if fix:
        found.text += f"\n\nFix: {fix}"


def _origin(error: ErrorInfo) -> tuple[object, ...]:
    return error.type, error.frames[-1:]


def caveats(trace: Trace, heard: Sequence[Hidden]) -> list[str]:
    if not heard:
        return []
    first = min(heard, key=lambda each: each.place)
    who = text.subject(trace, first.indices)
    # Each worker counts the items of a stream from 0.
    reads = {(each.place.worker, repr(each.indices)) for each in heard}
    if others := len(reads) - 1:
        who += f" and of {count(others, 'other')}"
    where = text.place(first.handler)
    return [
        text.printable(f"{where} hid an error in the read of {who}: {text.headline(first.error)}")
    ]
