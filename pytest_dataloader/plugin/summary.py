"""The header, the closing table and the report files. Under xdist, in the main process only.

It learns of runs from test reports alone. Every pytest run imports it, so `report` is imported on
use.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_dataloader.plugin.options import CONFIGURED, uses_dl
from pytest_dataloader.plugin.stash import TERMINAL, runs_on

if TYPE_CHECKING:
    from pytest_dataloader.model.settings import Settings

#: With these options pytest only lists things, so a stored report must stay as it is.
_MODES_THAT_RUN_NO_TEST = (
    "collectonly",
    "setuponly",
    "setupplan",
    "showfixtures",
    "show_fixtures_per_test",
    "cacheshow",
)
#: How pytest ends after a mistyped path, or a `-k` that matches nothing.
_NO_TEST_WAS_CHOSEN = (pytest.ExitCode.USAGE_ERROR, pytest.ExitCode.NO_TESTS_COLLECTED)


class Summary:
    def __init__(self, config: pytest.Config) -> None:
        self._configured = config.stash[CONFIGURED]
        self._runs: list[dict[str, Any]] = []
        self._audited: set[tuple[str, str]] = set()
        self._written: list[str] = []
        #: None if pytest prints no header.
        self._announced: bool | None = None
        if os.isatty(1):
            descriptor = config.stash[TERMINAL] = os.dup(1)
            config.add_cleanup(lambda: os.close(descriptor))

    def pytest_report_header(self, config: pytest.Config) -> list[str]:
        # Trying the mount takes time, so by default it waits until a test is known to need it.
        asked = self._configured.chosen is not None or self._configured.audit
        self._announced = asked or config.pluginmanager.has_plugin("dsession")
        return [self._header()] if self._announced else []

    def pytest_report_collectionfinish(self, items: Sequence[pytest.Item]) -> list[str]:
        due = self._announced is False and any(map(uses_dl, items))
        return [self._header()] if due else []

    def _header(self) -> str:
        from pytest_dataloader.model.units import show_size
        from pytest_dataloader.report.versions import installed
        from pytest_dataloader.system import shm

        settings = self._configured.settings
        backend, why = shm.choose(settings.shm_backend)
        if backend == "emulated":
            backend = _emulated_as_far_as_known(settings)
        words = [f"torch {installed('torch')}", f"shm backend {backend}"]
        if settings.shm:
            words.append(f"shm {show_size(settings.shm)}")
        if settings.spawn == "warm" and settings.spawns_warm:
            words.append("warm spawn")
        header = f"dataloader: {', '.join(words)}"
        return f"{header}; {why}" if why else header

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for run in runs_on(report):
            if loader := run.pop("audit_key", None):
                # Each xdist worker audits the loaders that it meets, so one may come twice.
                key = loader, run["cell"]["id"]
                if key in self._audited:
                    continue
                self._audited.add(key)
            self._runs.append(run)

    def _audit_failures(self) -> list[dict[str, Any]]:
        return [run for run in self._runs if run["built_at"] and not run["ok"]]

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._audit_failures() and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        if any(session.config.getoption(mode, False) for mode in _MODES_THAT_RUN_NO_TEST):
            return
        chose_no_test = session.exitstatus in _NO_TEST_WAS_CHOSEN and not self._runs
        for kind in ("json", "html"):
            if not (path := self._configured.outputs.get(kind)):
                continue
            if chose_no_test and os.path.isfile(path):
                self._written.append(f"no test ran, so {path} is left as it was")
                continue
            try:
                self._write_report(kind, path)
            except OSError as error:
                self._written.append(f"could not write {path}: {error.strerror}")
                session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    def _write_report(self, kind: str, path: Path) -> None:
        from pytest_dataloader.model.output_paths import Kind, require_replaceable
        from pytest_dataloader.report import data, html
        from pytest_dataloader.system.files import write_whole

        require_replaceable(path, Kind.JSON_REPORT if kind == "json" else Kind.HTML_REPORT)
        render = {"json": data.dumps, "html": html.page}[kind]
        write_whole(path, render(data.document(self._runs)))
        self._written.append(f"{kind.upper()} report: {path}")

    # pytest prints its FAILURES in a wrapper of this hook, so this one must be outside that.
    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_terminal_summary")
    def pytest_terminal_summary_around(self, terminalreporter: Any) -> Generator[None, None, None]:
        if not self._runs:
            return (yield)
        from pytest_dataloader.plugin.failures import repeats_shortened

        with repeats_shortened(terminalreporter):
            return (yield)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not (self._runs or self._written or self._configured.audit):
            return
        from pytest_dataloader.report import terminal

        self._print_audit_failures(terminalreporter)
        terminalreporter.write_sep("=", "dataloader: verdict and shared-memory peak")
        table = terminal.table(self._runs, verbose=terminalreporter.verbosity > 0)
        for line in [*table, *self._written]:
            terminalreporter.write_line(line)
        if self._configured.audit:
            loaders = len({loader for loader, _ in self._audited})
            faulty = len({run["test"] for run in self._audit_failures()})
            total = f"audit: {faulty} of {loaders} loaders failed"
            terminalreporter.write_line(total, red=bool(faulty), bold=True)

    def _print_audit_failures(self, terminalreporter: Any) -> None:
        """An audited test keeps its own outcome, so pytest prints nothing of these."""
        from pytest_dataloader.report.repeats import Repeats

        repeats = Repeats()
        for run in self._audit_failures():
            cell = f"[{run['cell']['id']}]"
            terminalreporter.write_sep("_", f"audit: {run['test']} {cell}", red=True, bold=True)
            terminalreporter.write_line(repeats.text_of(run, cell) or "\n\n".join(run["caveats"]))


def _emulated_as_far_as_known(settings: Settings) -> str:
    """The emulated backend needs hooks in torch, and a header is not worth importing torch for."""
    if "torch" not in sys.modules:
        return "emulated (if torch allows)"
    from pytest_dataloader.compat import torch_internals

    if torch_internals.can_watch_sharing():
        return "emulated"
    if settings.shm_backend == "auto":
        return "estimated (this torch does not allow emulated)"
    return "none (this torch does not allow emulated)"
