"""Runs jobs on behalf of one test, and keeps their results for the reports.

The fixture and the audit call this. It holds all that a run needs to know of pytest.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import replace

import pytest

from pytest_dataloader.model.cell import Cell
from pytest_dataloader.model.result import Result
from pytest_dataloader.plugin import modules, options, templates
from pytest_dataloader.plugin.stash import RUNS, TERMINAL
from pytest_dataloader.plugin.timeouts import deadline_of, outside_timeout
from pytest_dataloader.protocol.job import Job
from pytest_dataloader.report import data
from pytest_dataloader.report.progress import status_line
from pytest_dataloader.runner.caller import Caller
from pytest_dataloader.runner.cell import examine

#: What the cells of the latest calls have learnt, by their test and their number in it.
_KNOWN = pytest.StashKey[dict[tuple[str, int], Caller]]()
#: A parametrized test runs all its cases in one cell before the next, so several calls are kept.
_MOST_KNOWN = 32


class ItemRunner:
    def __init__(self, item: pytest.Item) -> None:
        __tracebackhide__ = True
        self.item, self._config = item, item.config
        self._calls = 0
        self.settings = options.settings_for(item)

    def with_surroundings(self, job: Job) -> Job:
        return replace(job, surroundings=modules.surroundings_of(self.item))

    @contextlib.contextmanager
    def caller(self, label: str, *, quiet: bool = False) -> Iterator[Caller]:
        with status_line(self._config.stash.get(TERMINAL, None), label) as progress:
            yield Caller(deadline_of(self.item), progress, relay_output=not quiet)

    def run(self, job: Job, cell: Cell, test: str, *, quiet: bool = False) -> Result:
        __tracebackhide__ = True
        if not job.script:
            templates.prepare(self.item, cell, self.settings)
        with self.caller(cell.id, quiet=quiet) as caller:
            earlier = self._earlier_cells(test)
            caller = replace(
                caller,
                known=earlier.known,
                faults=earlier.faults,
                sound_epochs=earlier.sound_epochs,
            )
            examined = examine(self.with_surroundings(job), cell, self.settings, caller)
        examined.result.nodeid = str(self.item.nodeid)
        folder = self._config.stash[options.CONFIGURED].outputs.get("repro")
        if folder and examined.result.findings:
            from pytest_dataloader.features.repro.make import reproduce

            base = self._config.invocation_params.dir
            with outside_timeout(self.item), self.caller("reproducer", quiet=True) as caller:
                reproduce(examined, test, folder, base, caller, self._say)
        return examined.result

    def _say(self, line: str) -> None:
        """Prints at once, though the test's output is captured."""
        plugins = self._config.pluginmanager
        capture, terminal = (
            plugins.getplugin("capturemanager"),
            plugins.getplugin("terminalreporter"),
        )
        line = f"{self.item.nodeid}: {line}"
        with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
            # Of an xdist worker's streams, only the standard error reaches the user.
            if terminal is None or hasattr(self._config, "workerinput"):
                print(f"\n{line}", file=sys.stderr, flush=True)
            else:
                terminal.write_line(line)
                terminal.flush()

    def _earlier_cells(self, test: str) -> Caller:
        """Holds what the cells of one call share."""
        self._calls += 1
        by_call = self._config.stash.setdefault(_KNOWN, {})
        known = by_call.setdefault((test, self._calls), Caller())
        if len(by_call) > _MOST_KNOWN:
            del by_call[next(iter(by_call))]
        return known

    def record(self, result: Result, test: str) -> data.Json:
        run = data.run_of(result, test, self.settings.ranks)
        run["overrides"] = options.overrides(self.item)
        self._config.stash[RUNS].append(run)
        return run
