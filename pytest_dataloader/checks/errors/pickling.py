"""A dataset that cannot travel to a worker. `queues` has the batches that cannot travel back.

Only workers that are new interpreters get the dataset by pickle, so a fork has neither fault.
"""

from __future__ import annotations

from pytest_dataloader.checks import advice, faults, text
from pytest_dataloader.checks.registry import Check
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.places import ErrorInfo
from pytest_dataloader.model.result import Finding
from pytest_dataloader.protocol.faults import Culprit
from pytest_dataloader.protocol.progress import Phase

#: These attributes of a functools.partial hold what was bound to it.
_BOUND = ("args", "keywords")


def pytest_dataloader_checks() -> list[Check]:
    return [
        Check("unpicklable-state", not_rebuilt_in_worker, is_cause=True, order=51),
        Check(
            ("unpicklable-state", "unpicklable-callable"),
            not_sent_to_worker,
            is_cause=True,
            order=52,
        ),
    ]


def not_rebuilt_in_worker(trace: Trace) -> Finding | None:
    if not (failure := faults.in_phase(trace, Phase.BOOT)):
        return None
    return text.finding(
        "unpicklable-state",
        trace,
        f"the dataset was pickled, but rebuilding it in {text.process(failure.place.worker)} "
        f"raised {failure.error.type}",
        text.traceback(failure.error),
        fixes=_fix_for_failed_rebuild(failure.error),
        worker=text.worker_of(failure.place.worker),
        without_workers=False,
        _error=failure.error,
    )


def not_sent_to_worker(trace: Trace) -> Finding | None:
    failure = faults.in_phase(trace, Phase.START)
    if not failure or trace.start == "fork":
        return None
    culprits = failure.culprits
    if "builtins.OSError" in failure.error.bases and not culprits:
        # The system refused to start the process, and pickling had no part in that.
        return None
    sent = "the dataset, collate_fn and worker_init_fn"
    if trace.loader.foreign or not trace.loaders:
        sent = "their function and its arguments"
    code = "unpicklable-state"
    if culprits and all(each.is_function for each in culprits):
        code = "unpicklable-callable"
    return text.finding(
        code,
        trace,
        f"{_named(culprits)} cannot be pickled for a worker",
        text.unpicklable(culprits) or text.traceback(failure.error),
        f"Workers get {sent} by pickle on macOS and Windows, and on Linux from Python 3.14.",
        fixes=_fix_for_culprits(culprits),
        culprits=[each.path for each in culprits],
        without_workers=False,
        _error=failure.error,
        _reached=trace.surfaced is not None,
    )


def _named(culprits: tuple[Culprit, ...]) -> str:
    if not culprits:
        return "the dataset"
    first, *others = culprits
    if others:
        return f"{first.path} and {len(others)} more"
    return first.path


def _fix_for_culprits(culprits: tuple[Culprit, ...]) -> list[str]:
    if not culprits:
        return ["Flatten the state, or define __getstate__ to leave it out."]
    fixes, state = [], []
    for each in culprits:
        if fix := _for_its_kind(each):
            fixes.append(fix)
        elif _has_holder(each.path):
            state.append(each.path)
        else:
            fixes.append(
                f"In place of {each.path}, use an object of your own that keeps what is "
                "needed to make it (a path, a name), and makes it in the worker on first use."
            )
    if state:
        fixes.append(advice.made_in_worker(state))
    return list(dict.fromkeys(fixes))


def _for_its_kind(culprit: Culprit) -> str | None:
    if culprit.is_function:
        return (
            "Pickle sends a function by its name, so define it with def at module level. "
            "Bind its arguments with functools.partial, or make it a class with __call__."
        )
    if culprit.type.startswith("class "):
        return "Pickle sends a class by its name, so define it at module level."
    if "SemLock created in a fork context" in culprit.message:
        return (
            "Make the lock, Value or Queue with the context that starts the workers: "
            'multiprocessing.get_context("spawn").Value(...), not multiprocessing.Value(...).'
        )
    if "non-leaf tensor" in culprit.message:
        return "Store the tensor's .detach(), or compute it under torch.no_grad()."
    return None


def _has_holder(path: str) -> bool:
    attribute = advice.last_attribute(path)
    return attribute is not None and not (attribute.name in _BOUND and attribute.subscripts)


def _fix_for_failed_rebuild(error: ErrorInfo) -> list[str]:
    functions = {frame.function for frame in error.frames}
    if "__getattr__" in functions:
        return [
            text.fix(
                "Pickle looks up __setstate__ before the object has any attribute. Begin "
                "__getattr__ with:",
                text.code(
                    'if name.startswith("__") or not vars(self):', "    raise AttributeError(name)"
                ),
            ),
        ]
    if "rebuild_storage_fd" in functions:
        seeded = "torch.Generator().manual_seed(torch.initial_seed())"
        return [
            text.fix(
                "A tensor that is made only for the pickle is freed before the worker can open "
                "it. A torch.Generator makes one, so leave it out. In its holder, with its own "
                "name:",
                advice.left_out_of_pickle({"generator": seeded}),
            ),
        ]
    if text.says(error, "Can't get attribute|has no attribute|No module named"):
        return ["Define it at the top level of a module that a new interpreter can import."]
    return ["Mend the import or the __setstate__, __reduce__ or constructor that is named above."]
