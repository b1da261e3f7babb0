"""A run that made no progress for `stall` seconds, or until the loader's own timeout.

A lost batch and a dead worker also stall the loop, so their checks come before this one.
"""

from __future__ import annotations

from pytest_dataloader.checks import hidden, provenance, text
from pytest_dataloader.checks.registry import on_trace
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.protocol.faults import ProcessState
from pytest_dataloader.protocol.progress import Phase

#: Further workers are most often stuck in the same place, so their stacks add only length.
_MOST_STACKS = 8
_FIX = (
    "Fix: Find what the last frame waits for. A timeout on that wait turns the hang into an "
    "error that can be handled. If it is only slow, raise the `stall` setting."
)


@on_trace(70, "hang", tried_alone=("hang",))
def hang(trace: Trace) -> Finding | None:
    if not (trace.stuck or trace.stalled_for):
        return None
    # The trainer goes last, since as a rule it only waits for a worker.
    stuck = sorted(trace.stuck, key=lambda state: (state.worker < 0, state.place))
    first = next(iter(stuck), ProcessState(-1, Phase.LOOP))
    waited = "the loader's timeout"
    if trace.stalled_for:
        waited = f"{trace.stalled_for:.1f} s"
    sentence = (
        f"no progress for {waited}: {text.process(first.worker)} is stuck "
        f"{text.doing(trace, first)}"
    )
    advice = [_FIX]
    if caught := next((each for each in trace.hidden if each.place.worker == first.worker), None):
        sentence += f", where it catches {caught.error.type} and goes on"
        advice = [*hidden.evidence(caught, "The read hides this error"), *hidden.FIX_FOR_RETRIES]
    return text.finding(
        "hang",
        trace,
        sentence,
        *(_stack_of(trace, state) for state in stuck[:_MOST_STACKS]),
        provenance.evidence(first.sample),
        *advice,
        indices=list(first.indices),
        worker=text.worker_of(first.worker),
        _request=first.request,
        _place=first.place,
        **provenance.facts(first.sample),
    )


def _stack_of(trace: Trace, state: ProcessState) -> str:
    frames = text.stack(state.frames) or ["(no Python stack)"]
    heading = f"{text.process(state.worker)}, {text.doing(trace, state)}:"
    return text.block(heading, text.block(*frames))
