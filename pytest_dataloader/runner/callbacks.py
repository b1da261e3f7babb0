"""Raises an error from `step` or `before_epoch` again in the test, with its own traceback.

`examine` calls it, in the controller, with the failure that the trainer reported. pytest shows a
function from its `def` down to the failing line, so each frame needs both lines. That is why
`tblib` is not used: it makes the failing line the function's first.
"""

from __future__ import annotations

import pickle
from types import TracebackType

from pytest_dataloader.checks.text import own_frames
from pytest_dataloader.model.places import Frame
from pytest_dataloader.protocol.faults import Failure


def rebuilt(failure: Failure) -> BaseException:
    error = _unpickled(failure)
    traceback = None
    for frame in reversed(own_frames(failure.error.frames)):
        traceback = _entry(frame, traceback)
    return error.with_traceback(traceback)


def _unpickled(failure: Failure) -> BaseException:
    try:
        error: BaseException = pickle.loads(failure.pickled or b"")
    except Exception:
        # Not every exception survives pickling, but its text does.
        return AssertionError(str(failure.error))
    return error


def _entry(frame: Frame, below: TracebackType | None) -> TracebackType:
    """Only running code has a frame, so run a line that claims to be at that place."""
    first = min(frame.first_line or frame.line, frame.line)
    source = "\n" * (frame.line - first) + "raise LookupError"
    code = compile(source, frame.file, "exec")
    code = code.replace(co_name=frame.function, co_firstlineno=first)
    try:
        exec(code, {})
    except LookupError as error:
        # The traceback's first entry is this function's own.
        made = error.__traceback__ and error.__traceback__.tb_next
    assert made
    return TracebackType(below, made.tb_frame, made.tb_lasti, frame.line)
