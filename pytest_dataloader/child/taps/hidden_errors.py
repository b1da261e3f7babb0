"""An experiment: tells of the errors that reading a sample catches and hides.

Tracing slows Python down, so a cell's own run never does it. It is done in an extra run, in a
scan's read from the moment that it raises, and in a stuck process, when the monitor signals it.

Only functions with a likely handler are traced. When one catches an error, the read is followed
from there up to the dataset's own method, to see what comes in the record's place. An error after
which the same record comes, as with a cache or a retry, is forgotten.
"""

from __future__ import annotations

import contextlib
import dis
import inspect
import math
import operator
import sys
import threading
import traceback
import types
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from pytest_dataloader.child.taps.provenance import Opened, ProvenanceTap
from pytest_dataloader.model import changes
from pytest_dataloader.model.origins import is_fetcher, origin_of
from pytest_dataloader.model.places import Frame
from pytest_dataloader.objects import handlers
from pytest_dataloader.objects.exceptions import describe
from pytest_dataloader.objects.graph import is_a, is_array, is_tensor
from pytest_dataloader.objects.handlers import RESULT, Handler, Step
from pytest_dataloader.objects.structure import is_image
from pytest_dataloader.protocol.channel import Slot
from pytest_dataloader.protocol.faults import Hidden, Instead, TracedFetch
from pytest_dataloader.protocol.progress import Phase

#: These end a loop or a wait, and tell of no failed read.
_CONTROL_FLOW = {"StopIteration", "StopAsyncIteration", "GeneratorExit", "Empty", "Full"}
#: In a cell, each process tells of this many reads, and only counts the rest.
_MOST_TOLD = 64
#: A read is followed for this many errors at once.
_MOST_FOLLOWED = 8


@changes.experiment(
    "An extra run, a scan or a process that is stuck is traced for the errors that it hides. A "
    "real-time signal asks the stuck one.",
    test="test_a_retry_loop_names_its_error_and_the_fix_works",
)
class HiddenErrors:
    def __init__(self, slot: Slot, emit: Callable[[Any], None], *, is_scan: bool = False) -> None:
        """A scan hears of every lost record, and of no other error."""
        self._slot, self._emit, self._is_scan = slot, emit, is_scan
        self._origin: ProvenanceTap | None = None
        self._is_stream = self._is_stuck = False
        #: The thread whose read is to be traced once `on_error` is called.
        self._waiting_thread: int | None = None
        #: By the id of a code object, whose hash would be too slow to compute at every call.
        self._tracers: dict[int, Any] = {}
        self._codes: list[types.CodeType] = []
        #: The latest error, until a handler has been seen to catch it.
        self._raised: BaseException | None = None
        self._followed: list[_Caught] = []
        #: The error that stands for the read in hand, and is told when that ends.
        self._settled: _Caught | None = None
        #: The reads that have been told of, by whether they lost their record.
        self._told: dict[bool, set[object]] = {False: set(), True: set()}
        self._lost: Counter[Instead] = Counter()
        #: How often each line was run. For a `try`, the runs that failed are taken off.
        self._line_counts: Counter[tuple[int, int]] = Counter()
        #: The lines of the `try` statements that have lost records.
        self._failing_tries: set[tuple[int, int]] = set()

    @contextlib.contextmanager
    def tracing(
        self, origin: ProvenanceTap, is_stream: bool, *, waits_for_error: bool = False
    ) -> Iterator[None]:
        self._origin, self._is_stream = origin, is_stream
        before = sys.gettrace()
        if waits_for_error:
            self._waiting_thread = threading.get_ident()
        else:
            sys.settrace(self._on_call)
        try:
            yield
        finally:
            if sys.gettrace() is not before:
                sys.settrace(before)
            self._waiting_thread = None
            self._raised, self._followed, self._settled = None, [], None

    def report_fetch(self, samples: int) -> None:
        """A stream may pack many records into an item, so the turns of its loop count too."""
        passed = max((self._line_counts[line] for line in self._failing_tries), default=0)
        lost, skipped = self._lost.total(), self._lost[Instead.NOTHING]
        self._emit(TracedFetch(self._slot.place, samples + skipped, lost, passed))
        self._lost.clear()

    def on_error(self, frame: types.FrameType) -> None:
        """Is called by a frame whose `try` block has just raised."""
        # A frame that began before the tracing has no tracer, even if the tracing has begun.
        is_unheard = frame.f_trace is None or sys.gettrace() != self._on_call
        if self._waiting_thread != threading.get_ident() or not is_unheard:
            return
        if tracer := self._tracer_for(frame):
            frame.f_trace = tracer(frame, "exception", sys.exc_info())
            sys.settrace(self._on_call)

    def on_signal(self, number: int, stopped: types.FrameType | None) -> None:
        self._is_stuck, self._raised = True, sys.exc_info()[1]
        for frame, _ in traceback.walk_stack(stopped):
            if handlers.handlers_in(frame.f_code):
                frame.f_trace = self._on_event
                # A loop that sleeps between its tries is most often found in the handler.
                self._look_for_catch(frame)
        sys.settrace(self._on_call)

    def _tracer_for(self, frame: types.FrameType) -> Any:
        if id(frame.f_code) not in self._tracers:
            self._codes.append(frame.f_code)
            tracer = self._on_event if handlers.may_hide_in(frame) else None
            self._tracers[id(frame.f_code)] = tracer
        return self._tracers[id(frame.f_code)]

    def _on_call(self, frame: types.FrameType, event: str, _: Any) -> Any:
        tracer = self._tracer_for(frame)
        if self._followed:
            self._advance(frame.f_back, _Caught.on_call, frame)
        if tracer and (self._is_scan or not self._is_stream):
            frame.f_trace_lines = self._is_stuck
        return tracer

    def _on_event(self, frame: types.FrameType, event: str, detail: Any) -> Any:
        if event == "line":
            self._line_counts[id(frame.f_code), frame.f_lineno] += 1
            self._look_for_catch(frame)
            self._advance(frame, _Caught.on_line)
        elif event == "exception":
            _, error, frames = detail
            self._raised, frame.f_trace_lines = error, True
            names = {kind.__name__ for kind in type(error).__mro__}
            for handler in _handlers_around(frame):
                if handler.suppressed & names:
                    self._catch(error.with_traceback(frames), frame, handler)
        else:
            self._advance(frame, _Caught.on_return, detail)
            if self._settled and self._settled.top is frame:
                self._end_read(self._settled, _has_raised(frame, detail))
            # A generator is traced anew when it is resumed, if it has a handler of its own.
            frame.f_trace = None
            return None
        return self._on_event

    def _look_for_catch(self, frame: types.FrameType) -> None:
        error = self._raised
        if error is None or error is not sys.exc_info()[1]:
            return
        # A traceback begins at the frame that has caught its error.
        if error.__traceback__ and error.__traceback__.tb_frame is frame:
            for handler in [each for each in _handlers_around(frame) if not each.suppressed][-1:]:
                self._raised = None
                self._catch(error, frame, handler)

    def _catch(self, error: BaseException, frame: types.FrameType, handler: Handler) -> None:
        if type(error).__name__ in _CONTROL_FLOW or self._slot.phase != Phase.FETCH:
            return
        if self._is_stuck:
            self._tell(_Caught(error, frame, handler, self._is_stream), None)
            return
        self._line_counts[id(frame.f_code), handler.tried.start] -= 1
        # In a stream, that is how a file of pickles ends.
        is_end = self._is_stream and isinstance(error, EOFError)
        if is_end or (self._settled and self._settled.instead):
            return
        for earlier in self._followed:
            if earlier.frame is frame and earlier.handler is handler:
                earlier.fail_again()
                return
        caught = _Caught(error, frame, handler, self._is_stream)
        caught.opened = self._origin.opened() if self._origin else None
        self._followed = [*self._followed[1 - _MOST_FOLLOWED :], caught]
        for each in caught.callers:
            each.f_trace, each.f_trace_lines = self._on_event, True
        frame.f_trace = self._on_event

    def _advance(self, frame: Any, step: Callable[..., None], *details: Any) -> None:
        """Has each error that is followed in this frame take in an event."""
        for caught in [each for each in self._followed if each.frame is frame]:
            step(caught, *details)
            if caught.instead is Instead.NOTHING:
                self._followed = []
                self._end_read(caught, has_raised=False)
                return
            if caught.instead:
                self._followed, self._settled = [], caught
                return
            if caught.frame is None:
                self._followed.remove(caught)
                if caught.may_explain and not self._is_scan:
                    self._settled = self._settled or caught

    def _end_read(self, caught: _Caught, has_raised: bool) -> None:
        self._settled = None
        instead = None if has_raised else caught.instead
        if instead:
            self._lost[instead] += 1
            self._failing_tries.add(caught.try_line)
        if instead or not self._is_scan:
            self._tell(caught, instead)

    def _tell(self, caught: _Caught, instead: Instead | None) -> None:
        _, indices = self._slot.current()
        if not self._is_scan:
            key, told = (repr(indices), caught.at), self._told[bool(instead)]
            if key in told or len(told) >= _MOST_TOLD:
                return
            told.add(key)
        sample = None
        if self._origin and caught.opened:
            sample = self._origin.provenance_of(caught.error, caught.opened, caught.variables)
        place, error = self._slot.place, describe(caught.error)
        self._emit(Hidden(place, error, caught.at, indices, instead, sample))


def _handlers_around(frame: types.FrameType) -> list[Handler]:
    return [each for each in handlers.handlers_in(frame.f_code) if frame.f_lineno in each.block]


def _has_returned(frame: types.FrameType) -> bool:
    """A tracer gets one event for a return, a yield, and an error that leaves the frame."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN_")


def _is_generator(frame: types.FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR)


def _has_raised(frame: types.FrameType, value: Any) -> bool:
    return value is None and not _has_returned(frame) and not _is_generator(frame)


def _callers_of(frame: types.FrameType) -> list[types.FrameType]:
    """From the outermost frame that reads just this sample, down to the frame's own caller."""
    frames = [frame]
    while (above := frames[-1].f_back) is not None:
        file = above.f_code.co_filename
        if is_fetcher(file) or origin_of(file) == "plugin":
            break
        frames.append(above)
    while len(frames) > 1 and frames[-1].f_code.co_name in ("__getitems__", "<listcomp>"):
        frames.pop()
    return frames[:0:-1]


def _as_key(value: Any) -> Any:
    """An index in builtin types, or None. Comparing any other value could run the user's code."""
    if type(value) is tuple:
        return tuple(map(_as_key, value))
    if is_array(value) and value.shape == () and value.dtype.kind in "iu":
        return operator.index(value)
    return value if type(value) in (int, str) else None


def _key_of(frame: types.FrameType) -> Any:
    code = frame.f_code
    names = (name for name in code.co_varnames[: code.co_argcount] if name not in ("self", "cls"))
    return _as_key(frame.f_locals.get(next(names, "")))


def _fields_of(sample: Any) -> list[Any]:
    if type(sample) is dict and sample:
        return list(sample.values())
    return list(sample) if type(sample) in (tuple, list) and sample else [sample]


def is_none(sample: Any) -> bool:
    """Also if its first field is."""
    return _fields_of(sample)[0] is None


def _size_of(field: Any) -> int:
    if is_image(field):
        return int(field.width * field.height)
    return math.prod(field.shape) if is_array(field) or _is_plain_tensor(field) else 0


def _is_plain_tensor(field: Any) -> bool:
    """A nested tensor has no shape."""
    return is_tensor(field) and not field.is_nested


def _has_data_further_on(sample: Any) -> bool:
    """Whether a later field is as large as the first, which may then be only an optional one."""
    first, *others = map(_size_of, _fields_of(sample))
    return max(others, default=0) >= max(first, 2)


class _Caught:
    """One error, and what the read has done since. It is followed in one frame at a time."""

    def __init__(
        self, error: BaseException, frame: types.FrameType, handler: Handler, is_stream: bool
    ) -> None:
        self.error, self.handler, self._is_stream = error, handler, is_stream
        self.at = Frame(frame.f_code.co_filename, handler.line, frame.f_code.co_name)
        self.try_line = id(frame.f_code), handler.tried.start
        #: The read goes on, and changes both its files and the variables of this frame.
        self.opened: Opened | None = None
        self.variables = dict(frame.f_locals)
        self.callers = _callers_of(frame)
        self.top = self.callers[0] if self.callers else frame
        self.instead: Instead | None = None
        #: No record was seen to be lost, but the error may be the cause of another finding.
        self.may_explain = False
        #: A missing file may be an optional one. A file that cannot be read never is.
        self._is_damage = is_a(error, OSError) and not is_a(error, FileNotFoundError)
        failed = list(traceback.walk_tb(error.__traceback__))
        readers = (each for each in [*self.callers, frame] if each.f_code.co_name == "__getitem__")
        self._keys = [key for key in map(_key_of, [self.top, *readers]) if key is not None]
        #: The functions that were reading the record, each with the index that it was given.
        self._keys_by_code = {
            each.f_code: key
            for each in [*self.callers, *(each for each, _ in failed)]
            if (key := _key_of(each)) in self._keys
        }
        self._enter(frame, failed[0][1])
        self._abandons, self._tried = handler.abandons, handler.tried
        self._block = range(0) if handler.suppressed else handler.block
        self._blanks.update(filter(None, [handler.preset]))

    def _enter(self, frame: types.FrameType, line: int) -> None:
        """Follows the error in a frame whose statement at this line has not got its value."""
        #: None once nothing more can come of the error.
        self.frame: Any = frame
        function = handlers.function_of(frame.f_code)
        self._steps = function.steps if function else {}
        self._failed = self._step = self._steps.get(line)
        self._target = self._failed.target if self._failed else RESULT
        self._is_guarded = bool(function and self._target in function.guarded)
        self._abandons = self._got_none = False
        self._block = self._tried = range(0)
        self._skipping = function.skipping_lines(line) if function and self._is_stream else set()
        variables = {name: frame.f_locals.get(name) for name in function.keys} if function else {}
        self._key_variables = {
            name: key for name, value in variables.items() if (key := _as_key(value)) in self._keys
        }
        #: The variables that hold a stand-in, and those that were the first to be given one.
        self._blanks: set[str] = set()
        self._replaced: set[str] = set()
        self.fail_again()

    def fail_again(self) -> None:
        self._is_in_try = True
        #: The failed work has been begun anew; it is being done; it has been done.
        self._is_retrying = self._is_getting_value = self._has_value = False
        #: The functions that have been called again. Their later calls are for other ends.
        self._called: set[types.CodeType] = set()

    def _has_given_up(self) -> bool:
        if self.frame.f_lineno in self._block:
            return True
        is_made_up_for = self._is_retrying or self._has_value
        return (self._abandons or self._is_guarded) and not is_made_up_for

    def on_line(self) -> None:
        line = self.frame.f_lineno
        step = self._steps.get(line)
        if step is not self._step:
            self._has_value |= self._is_getting_value
        is_in_try = line in self._tried or (step is not None and step is self._failed)
        if line in self._skipping and self._has_given_up():
            self.instead = Instead.NOTHING
        elif (is_in_try or line in self._block) and self._has_moved_on():
            self.instead = Instead.ANOTHER
        elif step and step is not self._step:
            self._take(step, line in self._block)
        self._is_retrying |= is_in_try and not self._is_in_try
        self._step, self._is_in_try = step, is_in_try

    def _has_moved_on(self) -> bool:
        if self._has_value or not self._key_variables:
            return False
        variables = self.frame.f_locals
        now = ((_as_key(variables.get(name)), key) for name, key in self._key_variables.items())
        return any(new is not None and new != old for new, old in now)

    def _take(self, step: Step, is_in_handler: bool) -> None:
        if is_in_handler:
            # Where the failed call needed no variable, the handler's may be that call again.
            is_like_failed = self._failed is not None and self._failed.is_stand_in
            is_blank = step.is_blank if is_like_failed else step.is_stand_in
        elif step.target == RESULT:
            is_blank = step.is_blank and self._has_given_up()
        else:
            is_blank = step.is_blank and step.target == self._target and step is not self._failed
        is_blank = is_blank and (self._is_damage or not step.is_default)
        if is_blank:
            self._replaced.add(step.target)
        if is_blank or step.source in self._blanks:
            self._blanks.add(step.target)
        else:
            self._blanks.discard(step.target)
            self._is_getting_value = step.target == self._target != step.source

    def on_call(self, callee: types.FrameType) -> None:
        code, step = callee.f_code, self._step
        if self._has_value or code in self._called or code not in self._keys_by_code:
            return
        self._called.add(code)
        is_in_its_place = step is not None and step.target in (self._target, RESULT)
        if is_in_its_place and _key_of(callee) not in (self._keys_by_code[code], None):
            self.instead = Instead.ANOTHER

    def on_return(self, value: Any) -> None:
        frame, step, is_blank = self.frame, self._step, RESULT in self._blanks
        has_ended = _is_generator(frame) and value is None and not is_blank
        if has_ended or _has_raised(frame, value):
            self.frame, self.may_explain = None, not has_ended or self._has_given_up()
            return
        passes_none_on = self._got_none and step and self._target in (step.source, step.target)
        gives_none = is_none(value) and bool(is_blank or passes_none_on or self._has_given_up())
        self.may_explain = gives_none or bool(self._blanks)
        blanks = (each for each in self._steps.values() if each.target in self._blanks)
        is_one_field = RESULT not in self._replaced and len(self._replaced) <= 1
        is_optional = is_one_field and not self._is_damage and _has_data_further_on(value)
        if self._is_damage and not gives_none and any(each.makes_blank_array for each in blanks):
            # A blank for an unreadable file counts in any field of the sample.
            self.instead = Instead.STAND_IN
        elif is_optional or not (gives_none or is_blank):
            self.frame = None
        elif frame is self.top:
            self.instead = Instead.NONE if gives_none else Instead.STAND_IN
        elif is_a(value, (int, float, str)):
            # A helper has given the default for one value.
            self.frame = None
        else:
            self._go_up(gives_none)

    def _go_up(self, gives_none: bool) -> None:
        callee, caller = self.frame.f_code.co_name, self.frame.f_back
        self._enter(caller, caller.f_lineno)
        if not (self._failed and self._failed.is_led_by(callee)):
            self.frame = None
        elif gives_none:
            self._got_none = True
        else:
            self._blanks.add(self._target)
