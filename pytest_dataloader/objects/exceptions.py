"""Turns exceptions, stacks and indices into bounded plain data."""

from __future__ import annotations

import sys
import traceback
import types
from collections.abc import Iterable

from pytest_dataloader.model.places import ErrorInfo, Frame
from pytest_dataloader.objects.graph import qualified

#: torch puts a worker's whole traceback in the message, and that must fit.
_MESSAGE = 20_000
_FRAMES = 100
_CHAIN = 8


def frames_of(stack: Iterable[tuple[types.FrameType, int]]) -> tuple[Frame, ...]:
    frames = [
        Frame(
            frame.f_code.co_filename, line or 0, frame.f_code.co_name, frame.f_code.co_firstlineno
        )
        for frame, line in stack
    ]
    if len(frames) > _FRAMES:
        del frames[_FRAMES // 2 : -_FRAMES // 2]
    return tuple(frames)


def current_stack() -> tuple[Frame, ...]:
    return frames_of(reversed(list(traceback.walk_stack(sys._getframe(1)))))


def describe(error: BaseException, depth: int = 0) -> ErrorInfo:
    try:
        message = str(error)
    except Exception:
        message = " ".join(each for each in error.args if isinstance(each, str)) or "<unprintable>"
    notes = vars(error).get("__notes__")
    if isinstance(notes, list):
        message = "\n".join([message, *(note for note in notes if isinstance(note, str))])
    if len(message) > _MESSAGE:
        message = f"{message[: _MESSAGE // 2]} ... {message[-_MESSAGE // 2 :]}"
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    is_group = any(kind.__name__ == "BaseExceptionGroup" for kind in type(error).__mro__)
    members = error.exceptions[:3] if is_group and depth < 2 else ()  # type: ignore[attr-defined]
    return ErrorInfo(
        type=type(error).__name__,
        message=message.encode(errors="backslashreplace").decode(),
        frames=frames_of(traceback.walk_tb(error.__traceback__)),
        bases=tuple(qualified(kind) for kind in type(error).__mro__),
        cause=describe(cause, depth + 1) if cause is not None and depth < _CHAIN else None,
        explicit=error.__cause__ is not None,
        members=tuple(describe(member, depth + 1) for member in members),
    )
