"""What to do about an exception from the user's code, for `checks.errors` and `checks.scope`."""

from __future__ import annotations

import linecache
import re

from pytest_dataloader.checks import text
from pytest_dataloader.checks.fixes import handles
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.places import ErrorInfo
from pytest_dataloader.protocol.faults import Failure
from pytest_dataloader.protocol.progress import Phase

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
_USUAL_FIXES = {
    Phase.FETCH: "Mend or leave out that record, or handle this case in the code above.",
    Phase.COLLATE: "Make that sample like the others, or pass a collate_fn that accepts both.",
    Phase.INIT: "worker_init_fn(worker_id) runs once in each worker, and never with "
    "num_workers=0. Mend it so that it works for every id and seed.",
    Phase.SAMPLER: "The sampler runs in the training process, so workers are not the cause. "
    "Check its arguments against the data.",
}

FOR_STOP_ITERATION = (
    "Fix: Give next() a default. Return a sample for that case, or raise another error and "
    "leave out the records that it names:",
    text.code("item = next(matches, None)", "if item is None:", "    raise LookupError(index)"),
)
FOR_LOST_TRACEBACK = (
    "Fix: Let the error through, or keep it as the cause. Then mend the error itself.",
    text.code("except Exception as error:", '    raise RuntimeError("...") from error'),
)


def for_known_message(failure: Failure) -> list[str]:
    """Empty if the message tells nothing about the fix."""
    if _made_folder_twice(failure.error):
        return [
            "Fix: Another worker may make the folder at any moment, even just after a check that "
            "it is missing. Accept one that is there:",
            text.code("os.makedirs(folder, exist_ok=True)"),
        ]
    known = _FIXES
    if failure.phase == Phase.COLLATE:
        known = _FIXES | _COLLATE_FIXES
    for pattern, fix in known.items():
        if text.says(failure.error, pattern):
            return [f"Fix: {fix}"]
    return []


def _made_folder_twice(error: ErrorInfo) -> bool:
    if "builtins.FileExistsError" not in error.bases or not error.frames:
        return False
    # os.mkdir has no frame of its own, so only the line that calls it tells.
    last = error.frames[-1]
    source = linecache.getline(last.file, last.line)
    return bool(re.search("mkdir|makedirs", f"{last.function} {source}"))


def for_phase(failure: Failure) -> str:
    """For an error of which only the place is known."""
    if failure.phase == Phase.COLLATE and not failure.odd:
        return "Fix: No one sample stands out, so look at collate_fn itself."
    return f"Fix: {_USUAL_FIXES[failure.phase]}"


def for_workers_only(trace: Trace) -> list[str]:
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
