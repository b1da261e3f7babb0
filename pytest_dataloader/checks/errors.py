"""Exceptions from the user's code: the dataset, collate, init, sampler, source or a wrapper."""

from __future__ import annotations

import linecache
import re
from typing import Any

from pytest_dataloader.checks import faults, handles, text
from pytest_dataloader.checks.registry import on_trace
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.origins import origin_of
from pytest_dataloader.model.places import ErrorInfo
from pytest_dataloader.model.result import Finding
from pytest_dataloader.model.units import count
from pytest_dataloader.protocol.faults import Failure
from pytest_dataloader.protocol.progress import Phase

#: Messages whose cure is known, and the cure.
_CURES = {
    "Seed must be between": "A worker's seed has 64 bits and NumPy takes 32. Use "
    "np.random.seed(torch.initial_seed() % 2**32).",
    "automatic differentiation": "In a worker, default_collate stacks into shared memory, which "
    "autograd cannot follow. Return detached tensors, and call requires_grad_() in the training "
    "step.",
    "daemonic processes are not allowed": "A worker may not start processes. Use threads there, "
    "or do this work before loading.",
}
_COLLATE_CURES = {
    "not resizable|equal size|size should be|Sizes of tensors must match": "Give the samples one "
    "shape in the dataset (convert, crop or pad), or pass a collate_fn that pads.",
    "NoneType|must contain tensors": "Return only tensors, arrays, numbers, strings and "
    "containers of them, or pass a collate_fn that deals with the rest.",
}
_USUAL_CURES = {
    Phase.FETCH: "Mend or leave out that record, or handle this case in the code above.",
    Phase.COLLATE: "Make that sample like the others, or pass a collate_fn that accepts both.",
    Phase.INIT: "worker_init_fn(worker_id) runs once in each worker, and never with "
    "num_workers=0. Mend it so that it works for every id and seed.",
    Phase.SAMPLER: "The sampler runs in the training process, so workers are not the cause. "
    "Check its arguments against the data.",
}
#: The findings for which a run with no workers is made after the real one.
_TRIED_ALONE = ("dataset-error", "collate-error", "traceback-lost", "worker-crash", "hang")


def _known_cure(failure: Failure) -> list[str]:
    if _made_folder_twice(failure.error):
        return [
            "Fix: Another worker may make the folder at any moment, even just after a check that "
            "it is missing. Accept one that is there:",
            text.code("os.makedirs(folder, exist_ok=True)"),
        ]
    cures = _CURES | _COLLATE_CURES if failure.phase == Phase.COLLATE else _CURES
    for pattern, cure in cures.items():
        if text.says(failure.error, pattern):
            return [f"Fix: {cure}"]
    return []


def _made_folder_twice(error: ErrorInfo) -> bool:
    if "builtins.FileExistsError" not in error.bases or not error.frames:
        return False
    # os.mkdir has no frame of its own, so only the line that calls it tells.
    last = error.frames[-1]
    source = linecache.getline(last.file, last.line)
    return bool(re.search("mkdir|makedirs", f"{last.function} {source}"))


def _usual_cure(failure: Failure) -> str:
    if failure.phase == Phase.COLLATE and not failure.odd:
        return "Fix: No one sample stands out, so look at collate_fn itself."
    return f"Fix: {_USUAL_CURES[failure.phase]}"


#: The errors that may also occur with no workers.
_ALSO_ALONE = (
    "dataset-error",
    "collate-error",
    "sampler-error",
    "traceback-lost",
    "missing-samples",
)


def reached_loop(error: ErrorInfo, trace: Trace) -> bool:
    """Whether the place that raised is in what the loop caught, as a frame or in torch's text."""
    frames = [frame for frame in error.frames if origin_of(frame.file) != "plugin"]
    if not trace.surfaced or not frames:
        return False
    quoted = f'File "{frames[-1].file}", line {frames[-1].line}'
    chain = trace.surfaced.error.chain()
    return any(frames[-1] in each.frames or quoted in each.message for each in chain)


@on_trace(60, *_ALSO_ALONE, "worker-init-error", tried_alone=_ALSO_ALONE)
def raised(trace: Trace) -> Finding | None:
    failure = faults.first_met(trace)
    if not (isinstance(failure, Failure) and failure.phase in faults.USERS_CODE):
        return None
    error, worker = failure.error, failure.place.worker
    reached = reached_loop(error, trace)
    facts: dict[str, Any] = {
        "indices": list(failure.indices),
        "worker": text.worker_of(worker),
        "_error": error,
        "_reached": reached,
        "_request": failure.request,
        "_place": failure.place,
    }
    if failure.phase == Phase.INIT:
        facts["without_workers"] = False
    subject = text.subject(trace, failure.indices)
    code, who = {
        Phase.FETCH: ("dataset-error", subject),
        Phase.COLLATE: ("collate-error", f"collating {text.listed(failure.indices)}"),
        Phase.INIT: ("worker-init-error", "worker_init_fn"),
        Phase.SAMPLER: ("sampler-error", "the sampler"),
    }[failure.phase]
    sentence = f"{who} raised {error.type} in {text.process(worker)}"
    if "builtins.StopIteration" in error.bases and not trace.surfaced and trace.finished:
        return _taken_for_the_end(trace, failure, sentence, facts)
    passed_on = (trace.reraised or worker < 0) and not trace.crashed
    if not reached and passed_on and not _torch_garbled_it(trace):
        return _lost(trace, failure, sentence, facts)
    hidden = None if reached else _why_unseen(trace)
    evidence = text.traceback(error)
    cure = _known_cure(failure)
    if not cure:
        cure = [_usual_cure(failure)]
        if failure.phase in (Phase.FETCH, Phase.COLLATE):
            facts["_record_fix"] = cure[0]
    return text.finding(code, trace, sentence, evidence, failure.odd, hidden, *cure, **facts)


def _torch_garbled_it(trace: Trace) -> bool:
    """Whether the loop caught just what torch made of a worker's error."""
    chain = trace.surfaced.error.chain() if trace.surfaced else ()
    frames = [frame for error in chain for frame in error.frames]
    return any(each.function == "reraise" and origin_of(each.file) == "torch" for each in frames)


def _why_unseen(trace: Trace) -> str:
    why = "torch passes on only subclasses of Exception; raise one of those"
    if _torch_garbled_it(trace):
        why = "torch builds its class again from one string, and this class loses that"
    elif any(each.phase in (Phase.SEND, Phase.RECEIVE) for each in trace.failures):
        why = "its class cannot be pickled; define that at module level"
    return (
        f"The training loop does not see this error, because {why}. It sees: {text.surfaced(trace)}"
    )


def _taken_for_the_end(
    trace: Trace, failure: Failure, sentence: str, facts: dict[str, Any]
) -> Finding:
    done = next((each for each in trace.passes if each.epoch == failure.place.epoch), None)
    length = trace.loader.length
    return text.finding(
        "missing-samples",
        trace,
        f"{sentence}, which the loop takes for the end of the epoch",
        text.traceback(failure.error),
        f"{done.batches} of {count(length, 'batch', 'batches')} arrived."
        if done and length
        else None,
        "Fix: Give next() a default. Return a sample for that case, or raise another error and "
        "leave out the records that it names:",
        text.code("item = next(matches, None)", "if item is None:", "    raise LookupError(index)"),
        **facts,
    )


def _lost(trace: Trace, failure: Failure, sentence: str, facts: dict[str, Any]) -> Finding:
    replacement = text.traceback(trace.surfaced.error) if trace.surfaced else None
    did = "replaced" if replacement else "swallowed"
    return text.finding(
        "traceback-lost",
        trace,
        f"{sentence}, and the code around the loader {did} it",
        text.traceback(failure.error),
        "The training loop saw this instead:" if replacement else "The training loop saw no error.",
        replacement,
        "Fix: Let the error through, or keep it as the cause. Then mend the error itself.",
        text.code("except Exception as error:", '    raise RuntimeError("...") from error'),
        **facts,
    )


@on_trace(80, "source-error", "dataset-error", tried_alone=("dataset-error",))
def unexplained(trace: Trace) -> Finding | None:
    """An error that the loop caught, and that no tap had reported."""
    failure = trace.surfaced or next(iter(faults.counted(trace)), None)
    if not failure:
        return None
    error = failure.error
    code, who = "source-error", "the code around the loader"
    if text.says(error, r"Caught \w+ in DataLoader worker process"):
        code, who = "dataset-error", "a worker"
    elif any(frame.file.endswith("_utils/fetch.py") for frame in error.frames):
        code, who = "dataset-error", "reading a batch"
    elif failure.phase == Phase.SOURCE:
        who = "building the loader"
    elif failure.phase == Phase.START:
        who = "starting a worker"
    return text.finding(
        code,
        trace,
        f"{who} raised {error.type}",
        text.traceback(error),
        "Fix: No sample had been read, so mend the call above or its arguments."
        if failure.phase == Phase.SOURCE
        else None,
        without_workers=True if failure.phase == Phase.SOURCE else None,
        _error=error,
        _reached=True,
    )


@on_trace(90, "missing-samples")
def short_batch(trace: Trace) -> Finding | None:
    """`__getitems__` that returns a sample for each index at times, and fewer at others."""
    counted = sorted((b for b in trace.batches if b.returned is not None), key=lambda b: b.place)
    short = [batch for batch in counted if (batch.returned or 0) < batch.samples]
    whole = [batch for batch in counted if batch.returned == batch.samples]
    # A list of columns has one length whatever was asked for.
    if not short or not whole or len({batch.returned for batch in counted}) == 1:
        return None
    first = short[0]
    lost = sum(batch.samples - (batch.returned or 0) for batch in short)
    return text.finding(
        "missing-samples",
        trace,
        f"__getitems__ returned {count(first.returned or 0, 'sample')} for the "
        f"{first.samples} indices {text.listed(first.indices)}",
        f"In all, {lost:,} of {sum(batch.samples for batch in counted):,} samples were dropped.",
        "Fix: Return one sample for each index, and leave bad records out beforehand:",
        text.code("dataset = Subset(dataset, [i for i in range(len(dataset)) if is_good(i)])"),
        indices=list(first.indices),
        worker=text.worker_of(first.place.worker),
        without_workers=True,
        _request=first.request,
    )


def say_scope(found: Finding, trace: Trace) -> None:
    """Adds whether the fault needs workers, and settles the fix, which depends on that."""
    if not trace.loader.workers:
        return
    if found.without_workers is None:
        if found._record_fix:
            text.add(
                found,
                "It was not tried with no workers. Try that first: if it passes there, the record "
                "is sound and the fix above does not apply.",
            )
        return
    if found.without_workers:
        where = "the record or the dataset" if found.code == "dataset-error" else "the code or data"
        text.add(
            found,
            f"It fails with no workers too, so the fault is in {where}, not in multiprocessing.",
        )
        return
    scope = "It does not occur with no workers."
    if found.code in _TRIED_ALONE:
        scope += (
            " That run came second, so a folder or a cache that the first one left behind may "
            "have helped it."
        )
    text.add(found, scope)
    if found._record_fix:
        found.text = found.text.replace(f"\n\n{text.wrap(found._record_fix)}", "")
    if found._record_fix or found.code == "hang":
        text.add(found, *_worker_fixes(trace))
    if not trace.loader.own_workers:
        text.add(found, f"The loader has num_workers=0; this cell chose {trace.loader.workers}.")


def _worker_fixes(trace: Trace) -> list[str]:
    """For a fault that needs workers, and whose message does not tell why."""
    if trace.start == "fork":
        fixes = [
            "Fix: A forked worker shares the parent's open files, connections and locks, and has "
            "none of its threads. Make such things in the worker, on first use:",
            handles.opened_in_each_process(),
        ]
    else:
        fixes = [
            "Fix: This worker imports the modules afresh and unpickles the dataset, so globals, "
            "class attributes and registrations made at run time are not there. Keep them on "
            "the dataset, or set them in worker_init_fn."
        ]
    if trace.loader.workers > 1:
        fixes += [
            "If the workers write files, one may meet another's unfinished work. Write them "
            "before loading starts, or let each appear whole:",
            text.code(
                'temporary = f"{path}.{os.getpid()}"',
                "pathlib.Path(temporary).write_bytes(data)",
                "os.replace(temporary, path)",
            ),
        ]
    return fixes
