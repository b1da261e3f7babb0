"""Sets what a cell's settings ask for, and nothing else. The referee has only these changes."""

from __future__ import annotations

import multiprocessing
from typing import Any

from pytest_dataloader.compat import start_methods, torch_internals
from pytest_dataloader.compat.loader_hooks import load_in_process
from pytest_dataloader.model import changes
from pytest_dataloader.objects.loaders.foreign import Proxy
from pytest_dataloader.protocol.plan import Plan


@changes.condition(
    "A cell is a machine whose default start method is the cell's. Only a given `start` overrules "
    "the code's own choice.",
    test="chooses_fork_for_its_lambda",
)
def set_default_start(plan: Plan, chosen: str | None) -> None:
    """Makes the cell's method the platform's default, which the user's code may still overrule.

    `chosen` is a method that the user's code chose before the trainer began.
    """
    if plan.cell.start != "main":
        start_methods.set_platform_default(plan.cell.start)
    if plan.forced_start:
        start_methods.overrule_choices()
    multiprocessing.set_start_method(chosen, force=True)


@changes.condition(
    "A cell has its workers, prefetch and persistence.",
    test="workers_started_by_the_constructor",
)
def vary(loader: Any, plan: Plan, default_workers: int) -> None:
    """Gives a loader the cell's options. `default_workers` is for one that has none of its own."""
    cell = plan.cell
    workers = cell.workers
    if isinstance(loader, Proxy):
        loader.vary(workers, plan.forced_start)
        return
    if workers is None:
        workers = loader.num_workers or default_workers
    if not workers:
        load_in_process(loader)
        return
    persistent = loader.persistent_workers if cell.persistent is None else cell.persistent
    torch_internals.set_options(
        loader,
        num_workers=workers,
        prefetch_factor=cell.prefetch or loader.prefetch_factor or 2,
        persistent_workers=persistent,
    )
    if plan.forced_start:
        torch_internals.set_options(loader, multiprocessing_context=plan.forced_start)
