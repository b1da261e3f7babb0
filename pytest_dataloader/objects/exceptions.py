"""Turns exceptions and stacks into bounded plain data.

It is called in the process where the error was raised. The exception itself may not survive
pickling, and its `__str__` may raise, so neither is relied on.
"""

from __future__ import annotations

import linecache
import os
import pathlib
import re
import sys
import traceback
import types
from collections.abc import Iterable, Iterator
from typing import Any

import psutil

from pytest_dataloader.model.places import ErrorInfo, Frame
from pytest_dataloader.model.redaction import redact
from pytest_dataloader.objects.graph import is_a, qualified

#: torch puts a worker's whole traceback in the message, and that must fit.
_LONGEST_MESSAGE = 20_000
#: A runaway recursion has thousands of frames, of which only both ends tell anything.
_MOST_FRAMES = 100
#: Causes may form a cycle.
_MOST_CAUSES = 8
#: Of an exception group, this many members are kept, down to this depth.
_MOST_MEMBERS = 3
_DEEPEST_GROUP = 2
_LONGEST_PATH = 4096
#: What programs say when an access is denied. SQLite and older torch have their own words.
DENIED = re.compile(
    "Permission denied|Read-only file system|readonly database|unable to open database"
    "|cannot be opened"
)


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
    message = _message_of(error)
    return ErrorInfo(
        type=type(error).__name__,
        message=message,
        frames=frames_of(traceback.walk_tb(error.__traceback__)),
        bases=tuple(qualified(kind) for kind in type(error).__mro__),
        cause=None if cause is None else describe(cause, depth + 1),
        explicit=error.__cause__ is not None,
        members=tuple(describe(member, depth + 1) for member in members),
        paths=_paths_of(error, message) if DENIED.search(message) else (),
    )


def _paths_of(error: BaseException, message: str) -> tuple[str, ...]:
    if isinstance(error, OSError) and error.filename:
        names = [error.filename2, error.filename]
    else:
        # Native writers seldom name the file.
        names = list(_values_in_failed_lines(error))
        if "database" in message:
            names += [file.path for file in psutil.Process().open_files()] + sys.argv[1:]
    paths = (str(name) for name in names if is_a(name, (str, pathlib.PurePath)))
    return tuple(os.path.realpath(p) for p in paths if len(p) < _LONGEST_PATH and "\0" not in p)


def _values_in_failed_lines(error: BaseException) -> Iterator[object]:
    """The constants and variables that stand in each line of the traceback, from the innermost."""
    for frame, number in reversed(list(traceback.walk_tb(error.__traceback__))):
        line = linecache.getline(frame.f_code.co_filename, number or 0)
        yield from (each for each in frame.f_code.co_consts if type(each) is str and each in line)
        for word in re.findall(r"\w+", line):
            yield frame.f_locals.get(word, frame.f_globals.get(word))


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
    # Only this process may know a secret, such as a variable that the user's code has loaded.
    message = redact(message)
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
