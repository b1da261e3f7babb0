"""An experiment: tells of the errors that reading a sample catches and hides.

Tracing is slow, so a cell's own run never does it. It is done in an extra run, and in a process
that is stuck, when the monitor asks by a signal. Each of these has its verdict behind it.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

from pytest_dataloader.model.origins import origin_of
from pytest_dataloader.model.places import Frame
from pytest_dataloader.objects import handlers
from pytest_dataloader.objects.exceptions import describe
from pytest_dataloader.protocol.channel import Slot
from pytest_dataloader.protocol.faults import Hidden
from pytest_dataloader.protocol.progress import Phase

#: These end a loop or a wait, and tell of no failed read.
_CONTROL_FLOW = {"StopIteration", "StopAsyncIteration", "GeneratorExit", "Empty", "Full"}
#: These end a file of pickles, or the search for an optional module.
_ENDS_OF_INPUT = {"EOFError", "ImportError", "ModuleNotFoundError"}
#: Each process tells of this many reads.
_MOST_TOLD = 64
#: A library's handlers are its own business, but for those of the methods that torch calls.
_READERS = ("__getitem__", "__getitems__", "__iter__")


class HiddenErrors:
    def __init__(self, slot: Slot, emit: Callable[[object], None]) -> None:
        self._slot, self._emit = slot, emit
        self._told: set[str] = set()
        self._is_stuck = False
        self._handlers_in = functools.cache(handlers.handlers_in)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        before = sys.gettrace()
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(before)

    def on_signal(self, number: int, stopped: types.FrameType | None) -> None:
        self._is_stuck = True
        for frame, _ in traceback.walk_stack(stopped):
            if self._handlers_in(frame.f_code):
                frame.f_trace = self._on_event
                # A loop that sleeps between its tries is most often found in the handler.
                self._look_at(frame)
        sys.settrace(self._on_call)

    def _on_call(self, frame: types.FrameType, event: str, _: Any) -> Any:
        code = frame.f_code
        is_wanted = origin_of(code.co_filename) == "user" or code.co_name in _READERS
        return self._on_event if is_wanted and self._handlers_in(code) else None

    def _on_event(self, frame: types.FrameType, event: str, detail: Any) -> Any:
        if event == "line":
            self._look_at(frame)
        elif event == "exception":
            _, error, frames = detail
            names = {kind.__name__ for kind in type(error).__mro__}
            for handler in self._around(frame):
                if handler.suppressed & names:
                    self._tell(error.with_traceback(frames), frame, handler)
        return self._on_event

    def _around(self, frame: types.FrameType) -> list[handlers.Handler]:
        return [each for each in self._handlers_in(frame.f_code) if frame.f_lineno in each.block]

    def _look_at(self, frame: types.FrameType) -> None:
        error = sys.exc_info()[1]
        # A traceback begins at the frame that has caught its error.
        if error is not None and error.__traceback__ and error.__traceback__.tb_frame is frame:
            for handler in [each for each in self._around(frame) if not each.suppressed][-1:]:
                self._tell(error, frame, handler)

    def _tell(self, error: BaseException, frame: types.FrameType, by: handlers.Handler) -> None:
        slot, name = self._slot, type(error).__name__
        # What ends one loop in good order may keep another one going for ever.
        if name in _CONTROL_FLOW or (name in _ENDS_OF_INPUT and not self._is_stuck):
            return
        if slot.phase != Phase.FETCH or len(self._told) >= _MOST_TOLD:
            return
        handler = Frame(frame.f_code.co_filename, by.line, frame.f_code.co_name)
        _, indices = slot.current()
        key = repr((indices, handler))
        if key not in self._told:
            self._told.add(key)
            self._emit(Hidden(slot.place, describe(error), handler, indices))
