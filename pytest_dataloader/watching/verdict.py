"""Judges a failure of a watched command. Most failures of training are none of loading's."""

from __future__ import annotations

import signal
from dataclasses import replace

from pytest_dataloader.checks import judge, scope, text
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.model.statuses import exit_status
from pytest_dataloader.protocol.progress import Phase

_OWN_CODE = (Phase.SOURCE, Phase.CALLBACK, Phase.DONE)
#: Someone has asked a process that dies of these to end.
_ASKED = (-signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)


def finding_of(trace: Trace) -> Finding | None:
    """None if loading is not at fault."""
    if trace.surfaced and trace.surfaced.error.type == "KeyboardInterrupt":
        return None
    for state in trace.crashed:
        if state.worker < 0 and (state.phase in _OWN_CODE or state.code in _ASKED):
            return _of_ranks(trace)
    was_met = trace.reraised or trace.crashed or any(f.place.worker < 0 for f in trace.failures)
    if trace.surfaced and trace.surfaced.phase in _OWN_CODE and not was_met:
        # The workers' errors are in batches that the loop never came to.
        trace = replace(trace, failures=[], shm_full=[])
    found = _cause(trace)
    if not found or found.code == "source-error":
        return None
    scope.say_scope(found, trace)
    return found


def _of_ranks(trace: Trace) -> Finding | None:
    found = judge.cause(trace)
    return found if found and found.code == "uneven-ranks" else None


def _cause(trace: Trace) -> Finding | None:
    """With a limit, the batches' sum would count against it, though they may never have met."""
    plan = trace.plan
    limit = plan.shm_limit or 0
    if trace.bus_errors and limit < _most_asked(trace):
        # Before torch 2.10 a page is taken only when it is written, so each seemed to have room.
        trace = replace(trace, shm_at_exit=limit)
    unlimited = replace(plan, settings=replace(plan.settings, shm=None))
    found = judge.cause(replace(trace, plan=unlimited))
    is_of_room = trace.shm_at_exit or (found and found.code == "shm-exhausted")
    return judge.cause(trace) if is_of_room else found


def _most_asked(trace: Trace) -> int:
    """If every worker had asked for the most that one did."""
    highest = max((used for rank in trace.group for _, used in rank.timeline), default=0)
    return highest * max(1, sum(rank.loader.workers for rank in trace.group))


def other_cause(trace: Trace) -> str:
    """What ended a trainer, where that was not loading."""
    who = f"rank {trace.rank}" if trace.plan.settings.world_size > 1 else "the training process"
    if trace.surfaced:
        return f"{who} raised {text.printable(text.headline(trace.surfaced.error))}"
    state = next((each for each in trace.crashed if each.worker < 0), None)
    said = f"{who} ended with {exit_status(state.code if state else None)}"
    # Its own handler for crashes, if it had one, has given way to ours.
    return f"{said}\n{text.printable(text.last_stack(state))}" if state and state.frames else said
