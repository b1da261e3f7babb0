"""What the referee met. It has no taps, so all that is known is what the training loop saw."""

from __future__ import annotations

from dataclasses import replace

from pytest_dataloader.checks import text
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.protocol.progress import Phase

#: torch's own words for a fault, and its code. The first that fits wins.
_CODES = {
    "unable to allocate shared memory|unable to write to file </torch_|Bus error": "shm-exhausted",
    "Too many open files|received 0 items of ancdata": "open-files-exhausted",
    "Cannot re-initialize CUDA": "cuda-in-worker",
    "exited unexpectedly|is killed by signal": "worker-crash",
    "DataLoader timed out": "hang",
    r"Caught \w+ in DataLoader worker process": "dataset-error",
}


def diagnose(run: Trace, real: Trace) -> Finding | None:
    """`real` is the cell's own run, which knows the loader."""
    if run.finished:
        return None
    code, evidence = ("worker-crash" if run.crashed else "hang"), None
    if run.surfaced:
        error = run.surfaced.error
        fetching = any(frame.file.endswith("_utils/fetch.py") for frame in error.frames)
        usual = "dataset-error" if fetching and run.surfaced.phase == Phase.LOOP else "source-error"
        code = next((code for words, code in _CODES.items() if text.says(error, words)), usual)
        evidence = text.traceback(error)
    seen = text.surfaced(run)
    return text.finding(
        code,
        replace(run, loaders=real.loaders, current=real.current),
        f"plain torch, in a new interpreter, ended with {seen}",
        evidence,
        "The plugin's own run did not fail. So the fault needs a second run or a race; or it is "
        "hidden by something that the test set up, which a new interpreter lacks. With "
        "trainer=fresh the plugin diagnoses it in such an interpreter.",
        surfaced_as=seen,
        _error=run.surfaced.error if run.surfaced else None,
        _reached=True,
    )
