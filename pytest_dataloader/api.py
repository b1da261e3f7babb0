"""The library functions, for use without pytest. They run in the caller's process.

The runner is imported on use, and after the settings are read, so a wrong one is refused at once.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pytest_dataloader.features.scan.result import Scan
from pytest_dataloader.features.sizing.result import Sizing
from pytest_dataloader.model.cell import cells_of
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.output_paths import Kind, output_path
from pytest_dataloader.model.result import LoaderFailure, Result
from pytest_dataloader.model.settings import DECLARED, Settings
from pytest_dataloader.protocol.job import Job


def run(
    source: Any,
    loader_args: Mapping[str, Any] | None = None,
    *,
    before_epoch: Callable[[Any, int], object] | None = None,
    step: Callable[[Any], object] | None = None,
    keep: int = 0,
    sample_id: Callable[[Any], object] | None = None,
    each_sample: Callable[[Any], object] | None = None,
    **settings: Any,
) -> list[Result]:
    """Runs every cell, and returns the results whatever they hold."""
    __tracebackhide__ = True
    arguments, chosen = _split(loader_args, settings)
    from pytest_dataloader.runner.caller import Caller
    from pytest_dataloader.runner.cell import examine
    from pytest_dataloader.runner.launchers import warm

    job = Job(source, arguments, before_epoch, step, keep, sample_id, each_sample)
    caller = Caller()
    if chosen.spawns_warm and "spawn" in chosen.start:
        # They import torch while the other cells run.
        warm.start(chosen.preload)
    return [examine(job, cell, chosen, caller).result for cell in cells_of(chosen)]


def check(
    source: Any,
    loader_args: Mapping[str, Any] | None = None,
    *,
    before_epoch: Callable[[Any, int], object] | None = None,
    step: Callable[[Any], object] | None = None,
    keep: int = 0,
    sample_id: Callable[[Any], object] | None = None,
    each_sample: Callable[[Any], object] | None = None,
    **settings: Any,
) -> list[Result]:
    """Runs every cell, and raises `LoaderFailure` for the first that has a finding."""
    __tracebackhide__ = True
    results = run(
        source,
        loader_args,
        before_epoch=before_epoch,
        step=step,
        keep=keep,
        sample_id=sample_id,
        each_sample=each_sample,
        **settings,
    )
    for result in results:
        if not result.ok:
            raise LoaderFailure(result)
    return results


def size(source: Any, loader_args: Mapping[str, Any] | None = None, **settings: Any) -> Sizing:
    """Measures the /dev/shm that a loader needs; and, given `shm`, the settings that fit it."""
    arguments, chosen = _split(loader_args, settings)
    from pytest_dataloader.features.sizing.run import size_all
    from pytest_dataloader.runner.caller import Caller

    return size_all(Job(source, arguments), chosen, Caller())


def scan(
    source: Any,
    loader_args: Mapping[str, Any] | None = None,
    *,
    sample_id: Callable[[Any], object] | None = None,
    each_sample: Callable[[Any], object] | None = None,
    journal: str | os.PathLike[str] | None = None,
    limit: int | None = None,
    **settings: Any,
) -> Scan:
    """Reads every sample once, and returns the bad ones. It raises for none of them."""
    __tracebackhide__ = True
    arguments, chosen = _split(loader_args, settings)
    from pytest_dataloader.features.scan import options, run
    from pytest_dataloader.features.scan.progress import ScanProgress
    from pytest_dataloader.runner.caller import Caller

    asked = options.Options(output_path(journal, "journal", Path.cwd(), Kind.JOURNAL), limit)
    job = Job(source, arguments, sample_id=sample_id, each_sample=each_sample)
    with contextlib.closing(ScanProgress("scan")) as progress:
        return run.scan(job, options.only_cell(chosen), chosen, asked, Caller(), progress).scan


def _split(
    loader_args: Mapping[str, Any] | None, keywords: Mapping[str, Any]
) -> tuple[dict[str, Any], Settings]:
    """A keyword is a setting, or else an argument of `DataLoader`, as for the fixture."""
    arguments, settings = dict(loader_args or {}), dict(keywords)
    if others := settings.keys() - DECLARED.keys():
        from pytest_dataloader.objects.loaders.sources import LOADER_ARGUMENTS

        for name in others.intersection(LOADER_ARGUMENTS):
            if name in arguments:
                raise UsageError(f"{name} is given twice: in loader_args, and as a keyword")
            arguments[name] = settings.pop(name)
    return arguments, Settings().updated(settings)
