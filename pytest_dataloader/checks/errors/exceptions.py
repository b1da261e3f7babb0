"""Exceptions from the user's code: the dataset, collate, init, sampler, source or a wrapper.

The taps report an error whole, from the process that raised it. What the training loop caught may
be that error, a garbled copy, another error or nothing, and the finding says which.
"""

from __future__ import annotations

import linecache
import re
from typing import Any

from pytest_dataloader.checks import faults, provenance, text
from pytest_dataloader.checks.registry import Check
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
#: Patterns of the messages whose fix is known, and the fix.
_FIXES = {
    "Seed must be between": "A worker's seed has 64 bits and NumPy takes 32. Use "
    "np.random.seed(torch.initial_seed() % 2**32).",
    "automatic differentiation": "In a worker, default_collate stacks into shared memory, which "
    "autograd cannot follow. Return detached tensors, and call requires_grad_() in the training "
    "step.",
    "daemonic processes are not allowed": "A worker may not start processes. Use threads there, "
    "or do this work before loading.",
}
_COLLATE_FIXES = {
    "not resizable|equal size|size should be|Sizes of tensors must match": "Give the samples one "
    "shape in the dataset (convert, crop or pad), or pass a collate_fn that pads.",
    "NoneType|must contain tensors": "Return only tensors, arrays, numbers, strings and "
    "containers of them, or pass a collate_fn that deals with the rest.",
}
_FOR_AN_ODD_SAMPLE = "Make that sample like the others, or pass a collate_fn that accepts both."
_FOR_A_SAMPLER = (
    "The sampler runs in the training process, so workers are not the cause. Check its arguments "
    "against the data."
)
FOR_STOP_ITERATION = text.fix(
    "Give next() a default. Return a sample for that case, or raise another error and "
    "leave out the records that it names:",
    text.code("item = next(matches, None)", "if item is None:", "    raise LookupError(index)"),
)
FOR_LOST_TRACEBACK = text.fix(
    "Let the error through, or keep it as the cause. Then mend the error itself.",
    text.code("except Exception as error:", '    raise RuntimeError("...") from error'),
)


def pytest_dataloader_checks() -> list[Check]:
    return [
        Check(
            (*_ALSO_ALONE, "worker-init-error"),
            raised,
            is_cause=True,
            order=60,
            tried_alone=_ALSO_ALONE,
        ),
        Check(
            ("source-error", "dataset-error"),
            unexplained,
            is_cause=True,
            order=80,
            tried_alone=("dataset-error",),
        ),
    ]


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
    known_fix = _fix_for_known_message(failure)
    return text.finding(
        _CODES[failure.phase],
        trace,
        _sentence(trace, failure),
        text.traceback(failure.error),
        failure.odd,
        provenance.evidence(failure.sample),
        _why_unseen(trace, failure.error),
        fixes=[known_fix or _fix_for_phase(failure)],
        _needs_cause=not known_fix and failure.phase != Phase.SAMPLER,
        **_facts(trace, failure),
    )


def _why_unseen(trace: Trace, error: ErrorInfo) -> str | None:
    if _reached_loop(error, trace):
        return None
    if trace.loader.foreign:
        why = f"{trace.loader.name} does not pass it on"
    elif _torch_garbled_it(trace):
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
        fixes=[FOR_STOP_ITERATION],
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
        fixes=[FOR_LOST_TRACEBACK],
        **_facts(trace, failure),
    )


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
        fixes=[_fix_for_source(failure)],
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
    return "No sample had been read, so mend the call above or its arguments."


def _fix_for_known_message(failure: Failure) -> str | None:
    if _made_folder_twice(failure.error):
        return text.fix(
            "Another worker may make the folder at any moment, even just after a check that "
            "it is missing. Accept one that is there:",
            text.code("os.makedirs(folder, exist_ok=True)"),
        )
    return _fix_among(_FIXES, failure.error)


def _fix_among(fixes: dict[str, str], error: ErrorInfo) -> str | None:
    return next((fix for pattern, fix in fixes.items() if text.says(error, pattern)), None)


def _made_folder_twice(error: ErrorInfo) -> bool:
    if "builtins.FileExistsError" not in error.bases or not error.frames:
        return False
    # os.mkdir has no frame of its own, so only the line that calls it tells.
    last = error.frames[-1]
    source = linecache.getline(last.file, last.line)
    return bool(re.search("mkdir|makedirs", f"{last.function} {source}"))


def _fix_for_phase(failure: Failure) -> str | None:
    if failure.phase == Phase.SAMPLER:
        return _FOR_A_SAMPLER
    if failure.phase != Phase.COLLATE:
        return None
    if known := _fix_among(_COLLATE_FIXES, failure.error):
        return known
    return _FOR_AN_ODD_SAMPLE if failure.odd else None
