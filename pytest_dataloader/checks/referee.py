"""What the referee met. It has no taps, so all that is known is what the training loop saw.

`runner.confirm` calls this when plain torch fails and the plugin's own run did not.
"""

from __future__ import annotations

from dataclasses import replace

from pytest_dataloader.checks import faults, text
from pytest_dataloader.checks.resources.shm import NO_ROOM
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.protocol.progress import Phase

#: torch's own words for a fault, and its code. The first that fits wins.
_CODES = {
    NO_ROOM: "shm-exhausted",
    "Too many open files|received 0 items of ancdata": "open-files-exhausted",
    "Cannot re-initialize CUDA": "cuda-in-worker",
    faults.WORKER_DIED: "worker-crash",
    "DataLoader timed out": "hang",
    faults.FROM_A_WORKER: "dataset-error",
}


def diagnose(run: Trace, real: Trace) -> Finding | None:
    """`real` is the cell's own run, which knows the loader."""
    if run.finished:
        return None
    error, traceback = None, None
    if run.surfaced:
        error = run.surfaced.error
        traceback = text.traceback(error)
    seen = text.surfaced(run)
    return text.finding(
        _code_of(run),
        replace(run, loaders=real.loaders, current=real.current),
        f"plain torch, in a new interpreter, ended with {seen}",
        traceback,
        "The plugin's own run did not fail. So the fault needs a second run or a race; or it is "
        "hidden by something that the test set up, which a new interpreter lacks. With "
        "trainer=fresh the plugin diagnoses it in such an interpreter.",
        surfaced_as=seen,
        _error=error,
        _reached=True,
    )


def _code_of(run: Trace) -> str:
    if not run.surfaced:
        return "worker-crash" if run.crashed else "hang"
    error = run.surfaced.error
    # torch blames shared memory for every bus error, which can be right only under a limit.
    if run.plan.shm_limit and text.says(error, "Bus error"):
        return "shm-exhausted"
    for words, code in _CODES.items():
        if text.says(error, words):
            return code
    if run.surfaced.phase == Phase.LOOP and faults.was_fetching(error):
        return "dataset-error"
    return "source-error"
