"""Says whether a fault needs workers.

The runner calls `say_scope` once for each finding, after it has tried the run with no workers.
That try can show that the record is sound, so this also withdraws a fix which blames the record.
"""

from __future__ import annotations

from pytest_dataloader.checks import text
from pytest_dataloader.checks.fixes import errors as fixes
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding

#: A first run may leave something behind that hides one of these from a second run.
_HIDDEN_BY_A_FIRST_RUN = (
    "dataset-error",
    "collate-error",
    "traceback-lost",
    "worker-crash",
    "hang",
)


def say_scope(found: Finding, trace: Trace) -> None:
    """Adds whether the fault needs workers, and settles the fix, which depends on that."""
    if not trace.loader.workers:
        return
    if found.without_workers is None:
        _say_untried(found)
    elif found.without_workers:
        _say_also_alone(found)
    else:
        _say_needs_workers(found, trace)


def _say_untried(found: Finding) -> None:
    if found._record_fix:
        text.add(
            found,
            "It was not tried with no workers. Try that first: if it passes there, the record "
            "is sound and the fix above does not apply.",
        )


def _say_also_alone(found: Finding) -> None:
    where = "the code or data"
    if found.code == "dataset-error":
        where = "the record or the dataset"
    text.add(
        found, f"It fails with no workers too, so the fault is in {where}, not in multiprocessing."
    )


def _say_needs_workers(found: Finding, trace: Trace) -> None:
    scope = "It does not occur with no workers."
    # With no workers there is no worker to shut down, so that took no second run.
    if found.code in _HIDDEN_BY_A_FIRST_RUN and not (trace.died_leaving and not trace.crashed):
        scope += (
            " That run came second, so a folder or a cache that the first one left behind may "
            "have helped it."
        )
    text.add(found, scope)
    if found._record_fix:
        found.text = found.text.replace(f"\n\n{text.wrap(found._record_fix)}", "")
    if found._record_fix or found.code == "hang":
        text.add(found, *fixes.for_workers_only(trace))
    if not trace.loader.own_workers:
        text.add(found, f"The loader has num_workers=0; this cell chose {trace.loader.workers}.")
