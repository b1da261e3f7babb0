"""Exceptions from the user's code: the dataset, collate, init, sampler, source or a wrapper.

The taps report an error whole, from the process that raised it. What the training loop caught may
be that error, a garbled copy, another error or nothing, and the finding says which.
"""

from __future__ import annotations

from typing import Any

from pytest_dataloader.checks import faults, provenance, text
from pytest_dataloader.checks.fixes import errors as fixes
from pytest_dataloader.checks.registry import on_trace
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.origins import origin_of
from pytest_dataloader.model.places import ErrorInfo
from pytest_dataloader.model.result import Finding
from pytest_dataloader.model.units import count
from pytest_dataloader.protocol.faults import Failure
from pytest_dataloader.protocol.progress import Phase

_CODES = {
    Phase.FETCH: "dataset-error",
    Phase.COLLATE: "collate-error",
    Phase.INIT: "worker-init-error",
    Phase.SAMPLER: "sampler-error",
}
#: The errors that may also occur with no workers.
_ALSO_ALONE = (
    "dataset-error",
    "collate-error",
    "sampler-error",
    "traceback-lost",
    "missing-samples",
)


@on_trace(60, *_ALSO_ALONE, "worker-init-error", tried_alone=_ALSO_ALONE)
def raised(trace: Trace) -> Finding | None:
    failure = faults.first_met(trace)
    if not (isinstance(failure, Failure) and failure.phase in faults.USERS_CODE):
        return None
    if "builtins.StopIteration" in failure.error.bases and trace.finished and not trace.surfaced:
        return _taken_for_the_end(trace, failure)
    if _was_lost_in_a_wrapper(trace, failure):
        return _lost(trace, failure)
    return _as_raised(trace, failure)


def _reached_loop(error: ErrorInfo, trace: Trace) -> bool:
    """Whether the place that raised is in what the loop caught, as a frame or in torch's text."""
    frames = [frame for frame in error.frames if origin_of(frame.file) != "plugin"]
    if not trace.surfaced:
        return False
    if not frames:
        # The plugin raised it, for an `each_sample` that returned False.
        return any(error.message in each.message for each in _caught(trace))
    raiser = frames[-1]
    quoted = f'File "{raiser.file}", line {raiser.line}'
    return any(raiser in each.frames or quoted in each.message for each in _caught(trace))


def _caught(trace: Trace) -> list[ErrorInfo]:
    """The error that the loop caught, and its causes."""
    if not trace.surfaced:
        return []
    return list(trace.surfaced.error.chain())


def _torch_garbled_it(trace: Trace) -> bool:
    """Whether the loop caught just what torch made of a worker's error."""
    frames = [frame for error in _caught(trace) for frame in error.frames]
    return any(each.function == "reraise" and origin_of(each.file) == "torch" for each in frames)


def _was_lost_in_a_wrapper(trace: Trace, failure: Failure) -> bool:
    """Whether the loader raised the error in the trainer, and the loop still did not get it."""
    was_in_trainer = trace.reraised or failure.place.worker < 0
    if trace.crashed or not was_in_trainer:
        return False
    return not _reached_loop(failure.error, trace) and not _torch_garbled_it(trace)


def _sentence(trace: Trace, failure: Failure) -> str:
    who = {
        Phase.FETCH: text.subject(trace, failure.indices),
        Phase.COLLATE: f"collating {text.listed(failure.indices)}",
        Phase.INIT: "worker_init_fn",
        Phase.SAMPLER: "the sampler",
    }[failure.phase]
    if failure.in_hooks:
        who = f"sample_id or each_sample, given {who},"
    return f"{who} raised {failure.error.type} in {text.process(failure.place.worker)}"


def _facts(trace: Trace, failure: Failure) -> dict[str, Any]:
    """The fields of the finding that do not depend on what became of the error."""
    facts: dict[str, Any] = {
        "indices": list(failure.indices),
        "worker": text.worker_of(failure.place.worker),
        "_error": failure.error,
        "_reached": _reached_loop(failure.error, trace),
        "_request": failure.request,
        "_place": failure.place,
        "_in_hooks": failure.in_hooks,
        **provenance.facts(failure.sample),
    }
    if failure.phase == Phase.INIT:
        facts["without_workers"] = False
    return facts


def _as_raised(trace: Trace, failure: Failure) -> Finding:
    facts = _facts(trace, failure)
    fix = fixes.for_known_message(failure)
    if not fix:
        fix = [fixes.for_phase(failure)]
        if failure.phase in (Phase.FETCH, Phase.COLLATE):
            facts["_record_fix"] = fix[0]
    return text.finding(
        _CODES[failure.phase],
        trace,
        _sentence(trace, failure),
        text.traceback(failure.error),
        failure.odd,
        provenance.evidence(failure.sample),
        _why_unseen(trace, failure.error),
        *fix,
        **facts,
    )


def _why_unseen(trace: Trace, error: ErrorInfo) -> str | None:
    if _reached_loop(error, trace):
        return None
    if _torch_garbled_it(trace):
        why = "torch builds its class again from one string, and this class loses that"
    elif any(each.phase in (Phase.SEND, Phase.RECEIVE) for each in trace.failures):
        why = "its class cannot be pickled; define that at module level"
    else:
        why = "torch passes on only subclasses of Exception; raise one of those"
    return (
        f"The training loop does not see this error, because {why}. It sees: {text.surfaced(trace)}"
    )


def _taken_for_the_end(trace: Trace, failure: Failure) -> Finding:
    done = next((each for each in trace.passes if each.epoch == failure.place.epoch), None)
    arrived = None
    if done and trace.loader.length:
        arrived = f"{done.batches} of {count(trace.loader.length, 'batch', 'batches')} arrived."
    return text.finding(
        "missing-samples",
        trace,
        f"{_sentence(trace, failure)}, which the loop takes for the end of the epoch",
        text.traceback(failure.error),
        provenance.evidence(failure.sample),
        arrived,
        *fixes.FOR_STOP_ITERATION,
        **_facts(trace, failure),
    )


def _lost(trace: Trace, failure: Failure) -> Finding:
    if trace.surfaced:
        did = "replaced"
        seen = ["The training loop saw this instead:", text.traceback(trace.surfaced.error)]
    else:
        did = "swallowed"
        seen = ["The training loop saw no error."]
    return text.finding(
        "traceback-lost",
        trace,
        f"{_sentence(trace, failure)}, and the code around the loader {did} it",
        text.traceback(failure.error),
        provenance.evidence(failure.sample),
        *seen,
        *fixes.FOR_LOST_TRACEBACK,
        **_facts(trace, failure),
    )


@on_trace(80, "source-error", "dataset-error", tried_alone=("dataset-error",))
def unexplained(trace: Trace) -> Finding | None:
    """An error that the loop caught, and that no tap had reported."""
    failure = trace.surfaced or next(iter(faults.counted(trace)), None)
    if not failure:
        return None
    code, who = _code_and_raiser(failure)
    found = text.finding(
        code,
        trace,
        f"{who} raised {failure.error.type}",
        text.traceback(failure.error),
        _fix_for_source(failure),
        _error=failure.error,
        _reached=True,
    )
    if failure.phase == Phase.SOURCE:
        found.without_workers = True
    return found


def _code_and_raiser(failure: Failure) -> tuple[str, str]:
    if text.says(failure.error, faults.FROM_A_WORKER):
        return "dataset-error", "a worker"
    if faults.was_fetching(failure.error):
        return "dataset-error", "reading a batch"
    if failure.phase == Phase.SOURCE:
        return "source-error", "building the loader"
    if failure.phase == Phase.START:
        return "source-error", "starting a worker"
    return "source-error", "the code around the loader"


def _fix_for_source(failure: Failure) -> str | None:
    if failure.phase != Phase.SOURCE:
        return None
    return "Fix: No sample had been read, so mend the call above or its arguments."
