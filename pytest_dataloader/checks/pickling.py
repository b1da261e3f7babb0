"""What cannot travel between processes: a dataset on its way out, or a batch on its way back."""

from __future__ import annotations

from pytest_dataloader.checks import faults, handles, paths, text
from pytest_dataloader.checks.registry import on_trace
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.places import Frame
from pytest_dataloader.model.result import Finding
from pytest_dataloader.protocol.faults import Culprit, Failure
from pytest_dataloader.protocol.progress import Phase

#: These attributes of a functools.partial hold what was bound to it.
_BOUND = ("args", "keywords")
#: The rest of the holders are mended in the same way, so their code would only bury the evidence.
_MOST_HOLDERS = 4


def _evidence(culprits: tuple[Culprit, ...]) -> str:
    lines = []
    for each in culprits:
        defined = f", defined at {text.place(each.defined_at)}" if each.defined_at else ""
        lines += [f"{each.path}: {each.type}{defined}", f"    {text.clip(each.message, 300)}"]
    return text.block(*lines)


def _cures(culprits: tuple[Culprit, ...]) -> list[str]:
    cures, state = [], []
    for each in culprits:
        if each.is_function:
            cures.append(
                "Fix: Pickle sends a function by its name, so define it with def at module level. "
                "Bind its arguments with functools.partial, or make it a class with __call__."
            )
        elif each.type.startswith("class "):
            cures.append("Fix: Pickle sends a class by its name, so define it at module level.")
        elif "SemLock created in a fork context" in each.message:
            cures.append(
                "Fix: Make the lock, Value or Queue with the context that starts the workers: "
                'multiprocessing.get_context("spawn").Value(...), not multiprocessing.Value(...).'
            )
        elif "non-leaf tensor" in each.message:
            cures.append("Fix: Store the tensor's .detach(), or compute it under torch.no_grad().")
        elif _has_holder(each.path):
            state.append(each.path)
        else:
            cures.append(
                f"Fix: In place of {each.path}, use an object of your own that keeps what is "
                "needed to make it (a path, a name), and makes it in the worker on first use."
            )
    return [*dict.fromkeys(cures), *_made_in_worker(state)]


def _has_holder(path: str) -> bool:
    attribute = paths.last_attribute(path)
    return attribute is not None and not (attribute.name in _BOUND and attribute.subscripts)


def _made_in_worker(culprits: list[str]) -> list[str]:
    if not culprits:
        return []
    parts = [
        "Fix: Leave it out of the pickle, and make it again in the worker on first use. If the "
        "class named here is a library's, do this for the attribute of yours that leads to it."
    ]
    holders = handles.by_holder(culprits)
    for holder, attributes in list(holders.items())[:_MOST_HOLDERS]:
        whole = dict.fromkeys(each.name for each in attributes if each.subscripts)
        note = f", where all of {', '.join(whole)} must be made again" if whole else ""
        parts.append(f"Add this to the class of {holder}{note}:")
        parts.append(handles.made_again([each.name for each in attributes]))
    if len(holders) > _MOST_HOLDERS:
        parts.append("Do the same in the other classes.")
    return parts


@on_trace(52, "unpicklable-state", "unpicklable-callable")
def not_sent_to_worker(trace: Trace) -> Finding | None:
    failure = faults.in_phase(trace, Phase.START)
    if not failure or trace.start == "fork":
        return None
    if "builtins.OSError" in failure.error.bases and not failure.culprits:
        # The system refused to start the process, and pickling had no part in that.
        return None
    culprits = failure.culprits
    what = culprits[0].path if culprits else "the dataset"
    more = f" and {len(culprits) - 1} more" if culprits[1:] else ""
    callables = bool(culprits) and all(each.is_function for each in culprits)
    return text.finding(
        "unpicklable-callable" if callables else "unpicklable-state",
        trace,
        f"{what}{more} cannot be pickled for a worker",
        _evidence(culprits) if culprits else text.traceback(failure.error),
        "Workers get the dataset, collate_fn and worker_init_fn by pickle on macOS and Windows, "
        "and on Linux from Python 3.14.",
        *_cures(culprits) or ["Fix: Flatten the state, or define __getstate__ to leave it out."],
        culprits=[each.path for each in culprits],
        without_workers=False,
        _error=failure.error,
        _reached=trace.surfaced is not None,
    )


@on_trace(51, "unpicklable-state")
def not_rebuilt_in_worker(trace: Trace) -> Finding | None:
    if not (failure := faults.in_phase(trace, Phase.BOOT)):
        return None
    error = failure.error
    cure = "Mend the import or the __setstate__, __reduce__ or constructor that is named above."
    code = None
    if any(frame.function == "__getattr__" for frame in error.frames):
        cure = (
            "Pickle looks up __setstate__ before the object has any attribute. Begin __getattr__ "
            "with:"
        )
        code = text.code(
            'if name.startswith("__") or not vars(self):', "    raise AttributeError(name)"
        )
    elif any(frame.function == "rebuild_storage_fd" for frame in error.frames):
        cure = (
            "A tensor that is made only for the pickle is freed before the worker can open it. "
            "A torch.Generator makes one, so leave it out. In its holder, with its own name:"
        )
        seeded = "torch.Generator().manual_seed(torch.initial_seed())"
        code = handles.left_out_of_pickle({"generator": seeded})
    elif text.says(error, "Can't get attribute|has no attribute|No module named"):
        cure = "Define it at the top level of a module that a new interpreter can import."
    return text.finding(
        "unpicklable-state",
        trace,
        f"the dataset was pickled, but rebuilding it in {text.process(failure.place.worker)} "
        f"raised {error.type}",
        text.traceback(error),
        f"Fix: {cure}",
        code,
        worker=text.worker_of(failure.place.worker),
        without_workers=False,
        _error=error,
    )


@on_trace(50, "missing-main-guard")
def unguarded(trace: Trace) -> Finding | None:
    line: Frame | None = trace.unguarded
    if not line:
        failure = faults.in_phase(trace, Phase.BOOT)
        if not (failure and text.says(failure.error, "bootstrapping phase")):
            return None
        line = next(iter(text.own_frames(failure.error.frames)), None)
    return text.finding(
        "missing-main-guard",
        trace,
        f"{text.place(line) if line else 'the script'} starts workers when the script is imported",
        text.block(*text.stack([line])) if line else None,
        "Each of these workers imports the script, so each would run it again from the top.",
        "Fix: Put the script's work under a guard:",
        text.code('if __name__ == "__main__":', "    main()"),
        without_workers=False,
    )


@on_trace(61, "unpicklable-batch", "sampler-error")
def not_sent_through_queue(trace: Trace) -> Finding | None:
    first = faults.first_met(trace)
    if isinstance(first, Failure) and first.phase == Phase.SEND:
        return _message_lost(trace, first)
    return None


@on_trace(63, "unpicklable-batch", "sampler-error")
def not_rebuilt_from_queue(trace: Trace) -> Finding | None:
    """A worker's death also fails the receiver, so this comes after the check for a crash."""
    failure = faults.in_phase(trace, Phase.RECEIVE)
    return _message_lost(trace, failure) if failure else None


def _message_lost(trace: Trace, failure: Failure) -> Finding:
    """A batch or an index that failed in a queue."""
    error, worker, culprits = failure.error, failure.place.worker, failure.culprits
    sending = failure.phase == Phase.SEND
    code = "unpicklable-batch"
    cure = "Return tensors, arrays, numbers and strings; convert the field in __getitem__."
    if sending != (worker >= 0):
        code, sentence = "sampler-error", "the sampler's indices cannot be sent to a worker"
        cure = "Yield plain values from the sampler, such as lists of numbers."
    elif sending:
        field = culprits[0].path if culprits else "a field"
        sentence = f"{field} of {text.subject(trace, failure.indices)} cannot leave worker {worker}"
    else:
        sentence = "a worker's batch cannot be rebuilt in the training process"
    if text.says(error, "non-leaf tensor"):
        cure = "Call .detach() on it, or compute it under torch.no_grad()."
    return text.finding(
        code,
        trace,
        sentence,
        _evidence(culprits) if culprits else None,
        text.traceback(error),
        "The queue's feeder thread drops this error, and the loader waits for ever."
        if sending
        else None,
        f"Fix: {cure}",
        indices=list(failure.indices),
        worker=text.worker_of(worker),
        culprits=[each.path for each in culprits],
        without_workers=False,
        _error=error,
        _reached=not sending and trace.surfaced is not None,
        _request=failure.request,
    )
