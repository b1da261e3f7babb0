"""Tells what a worker is waiting for, if it is still there a while after its loop has ended.

The worker calls `watch` as its last act. A signal from outside could not ask, since an interpreter
that is being taken apart has given up its handlers, and would die of it.
"""

from __future__ import annotations

import _thread
import contextlib
import sys
import threading
import time

from pytest_dataloader.child.taps.reporter import Reporter
from pytest_dataloader.objects.exceptions import stack_of
from pytest_dataloader.protocol.lifetimes import Lingering, ThreadState

#: Exit hooks that flush or close something are done within this time.
_SECONDS = 1.5


def watch(reporter: Reporter) -> None:
    # `threading` does not list such a thread, so no exit hook of the user's will wait for it.
    # It cannot start at a limit on threads, and that must not end the worker.
    has_begun = threading.Event()
    with contextlib.suppress(RuntimeError):
        _thread.start_new_thread(_report, (reporter, has_begun))
        # Python 3.14 dumps no stack at a crash while some thread has not yet begun to run.
        has_begun.wait(_SECONDS)


def _timed(thread: threading.Thread) -> str | None:
    if not isinstance(thread, threading.Timer):
        return None
    return getattr(thread.function, "__name__", type(thread.function).__name__)


def _report(reporter: Reporter, has_begun: threading.Event) -> None:
    has_begun.set()
    time.sleep(_SECONDS)
    stacks = {number: stack_of(frame) for number, frame in sys._current_frames().items()}
    main = threading.main_thread()
    others = [
        ThreadState(thread.name, thread.daemon, stacks.get(thread.ident or 0, ()), _timed(thread))
        for thread in threading.enumerate()
        if thread is not main
    ]
    reporter.emit(Lingering(reporter.slot.place, stacks.get(main.ident or 0, ()), tuple(others)))
