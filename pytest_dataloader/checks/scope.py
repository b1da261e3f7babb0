"""Says whether a fault needs workers, where no experiment has led to a conclusion.

`say_scope` is called once for each finding, after any experiments.
"""

from __future__ import annotations

from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding


def say_scope(found: Finding, trace: Trace) -> None:
    if found._proposals:
        found.notes.append("These settings were worked out, and have not been run.")
    if not trace.loader.any_workers:
        return
    if found.without_workers:
        found.notes.append("It fails with no workers too, so multiprocessing is not the cause.")
    elif found.without_workers is False:
        if not (found.cause or any(each.change == "no workers" for each in found.tried)):
            found.notes.append("It does not occur with no workers.")
        if not (trace.loader.own_workers or trace.loader.foreign):
            chosen = trace.loader.workers
            found.notes.append(f"The loader has num_workers=0; this cell chose {chosen}.")
    elif found._needs_cause and trace.plan.only_watches:
        found.notes.append("`check` runs the experiments that look for the cause.")
