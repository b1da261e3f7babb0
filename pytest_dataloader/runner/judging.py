"""What a cell's own run and its looks share: what is recorded, and how the record is judged."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from pytest_dataloader.checks import registry, scope
from pytest_dataloader.checks.errors import hidden
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.compat import torch_internals
from pytest_dataloader.model.cell import Cell
from pytest_dataloader.model.codes import COMPARED, all_codes
from pytest_dataloader.model.result import Finding
from pytest_dataloader.model.settings import Settings
from pytest_dataloader.protocol.job import Job
from pytest_dataloader.protocol.programs import Record, Train
from pytest_dataloader.runner import causes
from pytest_dataloader.runner.caller import Caller
from pytest_dataloader.runner.extra_runs import ExtraRuns

#: Samples that each worker fingerprints in an epoch. They bound the extra runs.
_RECORD = Record(indexed=64, streamed=1024)
COMPARED_LOADERS = 4
_OF_A_HOST = ("resume-mismatch", "process-leak")


def compares_nothing(settings: Settings) -> bool:
    return set(settings.ignore).issuperset(COMPARED)


def training(job: Job, cell: Cell, settings: Settings) -> Train:
    if not job.script:
        return Train(_record_for(cell, settings))
    alone, in_group = (replace(settings, world_size=size) for size in (1, 2))
    return Train(_record_for(cell, alone), _record_for(cell, in_group))


def _record_for(cell: Cell, settings: Settings) -> Record | None:
    """Workers' samples are noted for comparison with those that come with no workers."""
    if compares_nothing(settings) or not torch_internals.can_watch_fetches():
        return None
    return None if cell.start == "main" and settings.world_size == 1 else _RECORD


def explained(found: Finding, job: Job, trace: Trace, caller: Caller) -> Finding:
    """Narrows a fault to one sample, and looks for its cause."""
    extra_runs = ExtraRuns(job, trace, caller)
    if found.code in ("worker-crash", "hang") and (narrowed := extra_runs.narrow(trace)):
        found = registry.cause(narrowed) or found
    causes.explain(found, job, trace, caller, silent_faults)
    _add_hidden_error(found, trace, extra_runs)
    scope.say_scope(found, trace)
    registry.advise(found, trace)
    return found


def _add_hidden_error(found: Finding, trace: Trace, extra_runs: ExtraRuns) -> None:
    if hidden.may_explain(found, trace):
        hidden.add_to(found, trace, extra_runs.hidden_errors(found))


def _part_to_judge(trace: Trace, number: int, epochs: int) -> Trace:
    part = trace.part_of(number, 1 if trace.loaders[number].is_out_of_step else epochs)
    if not part.is_host:
        return part
    # Its samples are judged in the loaders that it holds.
    unsought = {*all_codes()}.difference(_OF_A_HOST).union(trace.plan.unsought)
    return replace(part, plan=replace(part.plan, unsought=tuple(unsought)))


def silent_faults(
    job: Job,
    trace: Trace,
    caller: Caller,
    caveats: list[str],
    is_fault: Callable[[Finding], bool] = bool,
) -> Iterator[Finding]:
    """Up to the first finding that is not ignored."""
    in_script, settings = job.script is not None, trace.plan.settings
    # A script's short epochs repeat within `batches`, even if one epoch was asked for.
    epochs = 1 if in_script and settings.epochs == 1 and "epochs" not in settings.unset else 2
    parts = [_part_to_judge(trace, number, epochs) for number in trace.loaders]
    parts = [part for part in parts if registry.silent_checks_for(part)]
    if len(parts) > COMPARED_LOADERS:
        caveats.append(f"only the first {COMPARED_LOADERS} loaders' samples were compared")
    for part in parts[:COMPARED_LOADERS]:
        extra_runs = ExtraRuns(job, part, caller)
        for found in registry.silent_faults(part, extra_runs, caveats):
            # A later loader's data may depend on the training before it, which is not replayed.
            if in_script and part.current and found.code == "data-mismatch":
                continue
            if found.code in part.plan.unsought or not is_fault(found):
                continue
            # What a script does between its epochs cannot be replayed, and may be meant.
            if in_script and found.code == "frozen-randomness" and found._may_be_meant:
                caveats.append(found.first_line)
                continue
            found._loader = part.current
            causes.explain(found, job, part, caller, silent_faults)
            _add_hidden_error(found, part, extra_runs)
            scope.say_scope(found, part)
            registry.advise(found, part)
            yield found
            if found.code not in trace.plan.settings.ignore:
                return
