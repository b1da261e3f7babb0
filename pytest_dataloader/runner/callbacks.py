"""Raises an error from `step` or `before_epoch` again in the test, with its own traceback."""

from __future__ import annotations

import contextlib
import pickle
from types import TracebackType

from pytest_dataloader.checks.text import own_frames
from pytest_dataloader.model.places import Frame
from pytest_dataloader.protocol.faults import Failure


def rebuilt(failure: Failure) -> BaseException:
    error: BaseException = AssertionError(str(failure.error))
    with contextlib.suppress(Exception):
        error = pickle.loads(failure.pickled or b"")
    traceback = None
    for frame in reversed(own_frames(failure.error.frames)):
        traceback = _entry(frame, traceback)
    return error.with_traceback(traceback)


def _entry(frame: Frame, below: TracebackType | None) -> TracebackType:
    """Only running code has a frame, so run a line that claims to be at that place."""
    first = min(frame.first_line or frame.line, frame.line)
    code = compile("\n" * (frame.line - first) + "raise LookupError", frame.file, "exec")
    try:
        exec(code.replace(co_name=frame.function, co_firstlineno=first), {})
    except LookupError as error:
        made = error.__traceback__ and error.__traceback__.tb_next
    assert made
    return TracebackType(below, made.tb_frame, made.tb_lasti, frame.line)
