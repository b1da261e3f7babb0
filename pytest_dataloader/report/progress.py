"""Shows how far long work has come: on a terminal's status line, or now and then in a log."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from tqdm import tqdm

_QUIET_SECONDS, _REDRAW_SECONDS = 2.0, 0.25
#: Where no status line can be drawn, as in a CI log, a line is printed this often.
_LOG_SECONDS = 15.0
ERASE_LINE = "\x1b[K"
#: Is given a few words on the state of the work, as often as the caller likes.
Show = Callable[[str], None]


class Bar(tqdm):  # type: ignore[type-arg]
    """A bar that the processes which we fork cannot notice."""

    # tqdm would start a thread, make a multiprocessing lock, and list this among the user's bars.
    monitor_interval = 0
    _lock = threading.RLock()
    _instances: ClassVar[Any] = weakref.WeakSet()


class Lines:
    """A file for a bar, which hands each of its states to a function as one line."""

    def __init__(self, say: Show) -> None:
        self._say = say

    def write(self, text: str) -> None:
        if line := text.strip():
            self._say(line)


@contextlib.contextmanager
def _states(form: str, say: Show, delay: float, every: float) -> Iterator[Show]:
    options: dict[str, Any] = {"file": Lines(say), "bar_format": form, "position": 0}
    with Bar(delay=delay, mininterval=every, miniters=0, leave=False, **options) as bar:

        def show(state: str) -> None:
            bar.set_description_str(state, refresh=False)
            bar.update(0)

        yield show


def logged(say: Show) -> contextlib.AbstractContextManager[Show]:
    return _states("{desc}, {elapsed_s:.0f} s", say, _LOG_SECONDS, _LOG_SECONDS)


def is_drawn_on(descriptor: int) -> bool:
    return os.isatty(descriptor) and os.environ.get("TERM") != "dumb"


@contextlib.contextmanager
def status_line(descriptor: int | None, label: str) -> Iterator[Show | None]:
    """It stands after whatever is on the line, such as pytest's dots, and leaves nothing behind."""
    if descriptor is None or not is_drawn_on(descriptor):
        yield None
        return

    def draw(text: str) -> None:
        # Saves the cursor and turns wrapping off, so that the line can be written over.
        os.write(descriptor, f"\x1b7\x1b[?7l {text}\x1b[K\x1b[?7h\x1b8".encode(errors="replace"))

    try:
        with _states("[{desc}, {elapsed_s:.0f} s]", draw, _QUIET_SECONDS, _REDRAW_SECONDS) as show:
            yield lambda state: show(f"{label}: {state}")
    finally:
        draw("")


@contextlib.contextmanager
def status_line_or_log(descriptor: int, label: str) -> Iterator[Show]:
    """For a command, which would otherwise seem to hang in a pipe."""

    def say(line: str) -> None:
        os.write(descriptor, f"{label}: {line}\n".encode())

    with status_line(descriptor, label) as show, logged(say) as log:
        yield show or log
