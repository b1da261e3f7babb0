"""Turns exceptions and stacks into bounded plain data.

It is called in the process where the error was raised. The exception itself may not survive
pickling, and its `__str__` may raise, so neither is relied on.
"""

from __future__ import annotations

import sys
import traceback
import types
from collections.abc import Iterable
from typing import Any

from pytest_dataloader.model.places import ErrorInfo, Frame
from pytest_dataloader.objects.graph import qualified

#: torch puts a worker's whole traceback in the message, and that must fit.
_LONGEST_MESSAGE = 20_000
#: A runaway recursion has thousands of frames, of which only both ends tell anything.
_MOST_FRAMES = 100
#: Causes may form a cycle.
_MOST_CAUSES = 8
#: Of an exception group, this many members are kept, down to this depth.
_MOST_MEMBERS = 3
_DEEPEST_GROUP = 2


def frames_of(stack: Iterable[tuple[types.FrameType, int]]) -> tuple[Frame, ...]:
    frames = []
    for frame, line in stack:
        code = frame.f_code
        frames.append(Frame(code.co_filename, line or 0, code.co_name, code.co_firstlineno))
    if len(frames) > _MOST_FRAMES:
        half = _MOST_FRAMES // 2
        del frames[half:-half]
    return tuple(frames)


def current_stack() -> tuple[Frame, ...]:
    return stack_of(sys._getframe(1))


def stack_of(frame: types.FrameType) -> tuple[Frame, ...]:
    return frames_of(reversed(list(traceback.walk_stack(frame))))


def describe(error: BaseException, depth: int = 0) -> ErrorInfo:
    cause = _cause_of(error) if depth < _MOST_CAUSES else None
    members = _members_of(error) if depth < _DEEPEST_GROUP else ()
    return ErrorInfo(
        type=type(error).__name__,
        message=_message_of(error),
        frames=frames_of(traceback.walk_tb(error.__traceback__)),
        bases=tuple(qualified(kind) for kind in type(error).__mro__),
        cause=None if cause is None else describe(cause, depth + 1),
        explicit=error.__cause__ is not None,
        members=tuple(describe(member, depth + 1) for member in members),
    )


def _message_of(error: BaseException) -> str:
    try:
        message = str(error)
    except Exception:
        message = " ".join(each for each in error.args if isinstance(each, str)) or "<unprintable>"
    notes = vars(error).get("__notes__")
    if isinstance(notes, list):
        message = "\n".join([message, *(note for note in notes if isinstance(note, str))])
    if len(message) > _LONGEST_MESSAGE:
        half = _LONGEST_MESSAGE // 2
        message = f"{message[:half]} ... {message[-half:]}"
    # A file's name may bring lone surrogates, which could not be printed.
    return message.encode(errors="backslashreplace").decode()


def _cause_of(error: BaseException) -> BaseException | None:
    if error.__cause__:
        return error.__cause__
    return None if error.__suppress_context__ else error.__context__


def _members_of(error: Any) -> Iterable[BaseException]:
    # The class is known by its name, because on Python 3.10 it comes from a backport.
    if any(kind.__name__ == "BaseExceptionGroup" for kind in type(error).__mro__):
        return tuple(error.exceptions[:_MOST_MEMBERS])
    return ()
