"""What to do about an object that cannot be pickled for a worker, or unpickled in one."""

from __future__ import annotations

from pytest_dataloader.checks import text
from pytest_dataloader.checks.fixes import handles, paths
from pytest_dataloader.model.places import ErrorInfo
from pytest_dataloader.protocol.faults import Culprit

#: These attributes of a functools.partial hold what was bound to it.
_BOUND = ("args", "keywords")
#: The rest of the holders are mended in the same way, so their code would only bury the evidence.
_MOST_HOLDERS = 4


def for_culprits(culprits: tuple[Culprit, ...]) -> list[str]:
    if not culprits:
        return ["Fix: Flatten the state, or define __getstate__ to leave it out."]
    fixes, state = [], []
    for each in culprits:
        if fix := _for_its_kind(each):
            fixes.append(fix)
        elif _has_holder(each.path):
            state.append(each.path)
        else:
            fixes.append(
                f"Fix: In place of {each.path}, use an object of your own that keeps what is "
                "needed to make it (a path, a name), and makes it in the worker on first use."
            )
    return [*dict.fromkeys(fixes), *_made_in_worker(state)]


def _for_its_kind(culprit: Culprit) -> str | None:
    if culprit.is_function:
        return (
            "Fix: Pickle sends a function by its name, so define it with def at module level. "
            "Bind its arguments with functools.partial, or make it a class with __call__."
        )
    if culprit.type.startswith("class "):
        return "Fix: Pickle sends a class by its name, so define it at module level."
    if "SemLock created in a fork context" in culprit.message:
        return (
            "Fix: Make the lock, Value or Queue with the context that starts the workers: "
            'multiprocessing.get_context("spawn").Value(...), not multiprocessing.Value(...).'
        )
    if "non-leaf tensor" in culprit.message:
        return "Fix: Store the tensor's .detach(), or compute it under torch.no_grad()."
    return None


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


def for_failed_rebuild(error: ErrorInfo) -> list[str]:
    functions = {frame.function for frame in error.frames}
    if "__getattr__" in functions:
        return [
            "Fix: Pickle looks up __setstate__ before the object has any attribute. Begin "
            "__getattr__ with:",
            text.code(
                'if name.startswith("__") or not vars(self):', "    raise AttributeError(name)"
            ),
        ]
    if "rebuild_storage_fd" in functions:
        seeded = "torch.Generator().manual_seed(torch.initial_seed())"
        return [
            "Fix: A tensor that is made only for the pickle is freed before the worker can open "
            "it. A torch.Generator makes one, so leave it out. In its holder, with its own name:",
            handles.left_out_of_pickle({"generator": seeded}),
        ]
    if text.says(error, "Can't get attribute|has no attribute|No module named"):
        return ["Fix: Define it at the top level of a module that a new interpreter can import."]
    return [
        "Fix: Mend the import or the __setstate__, __reduce__ or constructor that is named above."
    ]
