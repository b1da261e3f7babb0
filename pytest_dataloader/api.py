"""The library functions, for use without pytest."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from .model.cell import cells_of
from .model.plan import Job
from .model.result import LoaderFailure, Result
from .model.settings import Settings
from .model.sizing import Sizing


def run(
    source: Any,
    loader_args: Mapping[str, Any] | None = None,
    *,
    before_epoch: Callable[[Any, int], object] | None = None,
    step: Callable[[Any], object] | None = None,
    keep: int = 0,
    **settings: Any,
) -> list[Result]:
    """Runs every cell, and returns the results whatever they hold."""
    __tracebackhide__ = True
    chosen = Settings().updated(settings)
    from .engine.supervisor import Host
    from .runner.cell import examine

    job, host = Job(source, dict(loader_args or {}), before_epoch, step, keep), Host()
    return [examine(job, cell, chosen, host).result for cell in cells_of(chosen)]


def check(
    source: Any,
    loader_args: Mapping[str, Any] | None = None,
    *,
    before_epoch: Callable[[Any, int], object] | None = None,
    step: Callable[[Any], object] | None = None,
    keep: int = 0,
    **settings: Any,
) -> list[Result]:
    """Runs every cell, and raises `LoaderFailure` for the first that has a finding."""
    __tracebackhide__ = True
    results = run(source, loader_args, before_epoch=before_epoch, step=step, keep=keep, **settings)
    for result in results:
        if not result.ok:
            raise LoaderFailure(result)
    return results


def size(source: Any, loader_args: Mapping[str, Any] | None = None, **settings: Any) -> Sizing:
    """Measures the /dev/shm that a loader needs; and, given `shm`, the settings that fit it."""
    chosen = Settings().updated(settings)
    from .engine.supervisor import Host
    from .sizing.measure import size_all

    return size_all(Job(source, dict(loader_args or {})), chosen, Host())
