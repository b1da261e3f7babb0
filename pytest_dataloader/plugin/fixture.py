"""The object behind the `dl` fixture. It lives in the test's process, for one test in one cell.

Every run is recorded for the reports before anything is raised.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Callable, Iterable
from typing import Any

import pytest

from pytest_dataloader.features.scan.result import Scan
from pytest_dataloader.features.script.source import script_from
from pytest_dataloader.features.sizing.result import Sizing
from pytest_dataloader.model.cell import Cell, cells_of
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.origins import from_here
from pytest_dataloader.model.redaction import remember
from pytest_dataloader.model.result import Finding, LoaderFailure, Result
from pytest_dataloader.plugin.expect import Expectation, Finds, Raises
from pytest_dataloader.plugin.item_runner import ItemRunner
from pytest_dataloader.protocol.job import Job

_DEBUGGABLE = ("dataset-error", "collate-error", "sampler-error", "source-error")


class LoaderFixture:
    """Runs loaders in one cell."""

    def __init__(self, item: pytest.Item, cell: Cell | None) -> None:
        __tracebackhide__ = True
        self._item, self._item_runner = item, ItemRunner(item)
        if cell is None:
            raise UsageError("dl must be an argument of the test or of a fixture: def test_x(dl)")
        if cell not in cells_of(self._item_runner.settings):
            raise UsageError(
                "start, workers, prefetch and persistent choose the cells, so put them in a "
                "marker on the test, not on one of its parameters"
            )
        self.cell = cell
        self._expecting: list[Expectation] = []

    def run(
        self,
        source: Any,
        *,
        before_epoch: Callable[[Any, int], object] | None = None,
        step: Callable[[Any], object] | None = None,
        keep: int = 0,
        sample_id: Callable[[Any], object] | None = None,
        each_sample: Callable[[Any], object] | None = None,
        **loader_args: Any,
    ) -> Result:
        """Runs this cell, and returns the result whatever it holds."""
        __tracebackhide__ = True
        return self._run(Job(source, loader_args, before_epoch, step, keep, sample_id, each_sample))

    def check(
        self,
        source: Any,
        *,
        before_epoch: Callable[[Any, int], object] | None = None,
        step: Callable[[Any], object] | None = None,
        keep: int = 0,
        sample_id: Callable[[Any], object] | None = None,
        each_sample: Callable[[Any], object] | None = None,
        **loader_args: Any,
    ) -> Result:
        """Runs this cell, and fails the test on a finding."""
        __tracebackhide__ = True
        return self._check(
            Job(source, loader_args, before_epoch, step, keep, sample_id, each_sample)
        )

    def script(
        self,
        path: str | os.PathLike[str],
        *args: object,
        module: bool = False,
        nproc_per_node: int | None = None,
    ) -> Result:
        """Runs an unchanged training script in this cell, and fails the test on a finding.

        With `module`, `path` is a module's name. With `nproc_per_node`, torchrun starts it.
        """
        __tracebackhide__ = True
        remember(map(str, args))
        job = Job(script_from(path, args, module, nproc_per_node))
        with job.shared_by_runs(self._item_runner.settings):
            return self._check(job)

    def size(self, source: Any, **loader_args: Any) -> Sizing:
        """Measures the /dev/shm that the loader needs in this cell."""
        __tracebackhide__ = True
        from pytest_dataloader.features.sizing.run import size_cell

        with self._item_runner.caller("sizing") as caller:
            job = self._item_runner.with_surroundings(Job(source, loader_args))
            sizing = size_cell(job, self.cell, self._item_runner.settings, caller)
        self._item.add_report_section("call", "dataloader size", sizing.text)
        return sizing

    def scan(
        self,
        source: Any,
        *,
        sample_id: Callable[[Any], object] | None = None,
        each_sample: Callable[[Any], object] | None = None,
        journal: str | os.PathLike[str] | None = None,
        limit: int | None = None,
        **loader_args: Any,
    ) -> Scan:
        """Reads every sample once, with this cell's workers, and fails the test if any is bad."""
        __tracebackhide__ = True
        from pytest_dataloader.plugin.scans import scan_in_test

        job = Job(source, loader_args, sample_id=sample_id, each_sample=each_sample)
        scan, result = scan_in_test(self._item_runner, job, self.cell, journal, limit)
        self._record(result)
        if scan is None or not result.ok:
            raise LoaderFailure(result)
        return scan

    def raises(
        self,
        type: type[BaseException] | tuple[type[BaseException], ...],
        *,
        match: str | re.Pattern[str] | None = None,
        index: Any = None,
        origin: str | None = None,
        only: str | Iterable[str] | None = None,
    ) -> Expectation:
        """Holds when loading raises this error, and its traceback reaches the training loop."""
        __tracebackhide__ = True
        return Expectation(Raises(type, match, index, origin), self.cell, only, self._expecting)

    def finds(
        self,
        code: str,
        *,
        match: str | re.Pattern[str] | None = None,
        only: str | Iterable[str] | None = None,
    ) -> Expectation:
        """Holds when this finding is made."""
        __tracebackhide__ = True
        return Expectation(Finds(code, match), self.cell, only, self._expecting)

    def _id_in(self, cell: str) -> str:
        """This test's node id in another cell, or with no cell if `cell` is empty."""
        head, _, parameters = str(self._item.nodeid).partition("[")
        # The cell's id stands between hyphens, among the ids of the test's own parameters.
        own_cell = rf"(?<![^-]){re.escape(self.cell.id)}(?![^-])"
        with_gap = re.sub(own_cell, "\0", parameters[:-1], count=1)
        inside = with_gap.replace("\0", cell) if cell else re.sub("\0-?|-\0$", "", with_gap)
        return f"{head}[{inside}]" if inside else head

    def _run(self, job: Job) -> Result:
        __tracebackhide__ = True
        test = self._id_in("")
        result = self._item_runner.run(job, self.cell, test)
        has_main = any(cell.id == "main" for cell in cells_of(self._item_runner.settings))
        for found in result.findings:
            if has_main and found.without_workers and _can_debug(job, found):
                found.notes.append(f"Debug it in this process:\n    {self._debug_command()}")
        self._record(result)
        return result

    def _record(self, result: Result) -> None:
        run = self._item_runner.record(result, self._id_in(""))
        for expectation in self._expecting:
            expectation._seen.append((result, run))

    def _debug_command(self) -> str:
        file = from_here(self._item.path, self._item.config.invocation_params.dir)
        test = self._id_in("main").partition("::")[2]
        return f"pytest {shlex.quote(f'{file}::{test}')} --pdb"

    def _check(self, job: Job) -> Result:
        __tracebackhide__ = True
        result = self._run(job)
        if result.ok:
            return result
        debugging = self._item.config.getoption("usepdb", False) and not self._expecting
        can_debug = any(_can_debug(job, found) for found in result.findings)
        # The test process is no rank, so a source that asks for its group would fail otherwise.
        if debugging and can_debug and self.cell.start == "main" and result.world_size == 1:
            from pytest_dataloader.plugin.debug import traceback_here

            traceback = traceback_here(job, self._item_runner.settings)
            raise LoaderFailure(result).with_traceback(traceback)
        raise LoaderFailure(result)


def _can_debug(job: Job, found: Finding) -> bool:
    """Whether loading again in pytest's own process would stop in the frame that raised."""
    return found.code in _DEBUGGABLE and not (job.script or found._in_hooks)
