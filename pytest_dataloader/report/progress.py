"""A status line for long work. On a terminal it leaves nothing behind."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterator

_QUIET_SECONDS, _REDRAW_SECONDS = 2.0, 0.25
#: Where no status line can be drawn, as in a CI log, a line is printed this often.
LOG_SECONDS = 15.0


@contextlib.contextmanager
def status_line(descriptor: int | None, label: str) -> Iterator[Callable[[str], None] | None]:
    if descriptor is None or not os.isatty(descriptor) or os.environ.get("TERM") == "dumb":
        yield None
        return
    began = time.monotonic()
    due, drawn = began + _QUIET_SECONDS, False

    def draw(text: str) -> None:
        # Saves the cursor and turns wrapping off, so that the line can be written over.
        os.write(descriptor, f"\x1b7\x1b[?7l{text}\x1b[K\x1b[?7h\x1b8".encode(errors="replace"))

    def show(state: str) -> None:
        nonlocal due, drawn
        if (now := time.monotonic()) > due:
            due, drawn = now + _REDRAW_SECONDS, True
            draw(f" [{label}: {state}, {now - began:.0f} s]")

    try:
        yield show
    finally:
        if drawn:
            draw("")


@contextlib.contextmanager
def status_line_or_log(descriptor: int, label: str) -> Iterator[Callable[[str], None]]:
    """For a command, which would otherwise seem to hang in a pipe."""
    began = time.monotonic()
    due = began + LOG_SECONDS

    def log(state: str) -> None:
        nonlocal due
        if (now := time.monotonic()) > due:
            due = now + LOG_SECONDS
            os.write(descriptor, f"{label}: {state}, {now - began:.0f} s\n".encode())

    with status_line(descriptor, label) as show:
        yield show or log
