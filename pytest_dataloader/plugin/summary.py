"""The header, the closing table and the report files. Runs on the xdist controller only."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import pytest

from pytest_dataloader.model.settings import Settings
from pytest_dataloader.plugin.options import CHOSEN, uses_dl
from pytest_dataloader.plugin.stash import TERMINAL


class Summary:
    def __init__(self, config: pytest.Config) -> None:
        self._chosen = config.stash[CHOSEN]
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
        asked = self._chosen.settings != Settings() or self._chosen.audit
        self._announced = asked or config.pluginmanager.has_plugin("dsession")
        return [self._header()] if self._announced else []

    def pytest_report_collectionfinish(self, items: Sequence[pytest.Item]) -> list[str]:
        due = self._announced is False and any(map(uses_dl, items))
        return [self._header()] if due else []

    def _header(self) -> str:
        from pytest_dataloader.model.units import show_size
        from pytest_dataloader.report.versions import installed
        from pytest_dataloader.system import shm

        settings = self._chosen.settings
        backend, why = shm.choose(settings.shm_backend)
        words = [f"torch {installed('torch')}", f"shm backend {backend}"]
        words += [f"shm {show_size(settings.shm)}"] if settings.shm else []
        words += ["warm spawn"] if settings.spawn == "warm" else []
        return f"dataloader: {', '.join(words)}" + (f"; {why}" if why else "")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for run in getattr(report, "dataloader_runs", ()):
            # Each xdist worker audits the loaders that it meets.
            key = (run.pop("audit_key", None), run["cell"]["id"])
            if key not in self._audited:
                self._runs.append(run)
            if key[0]:
                self._audited.add(key)

    def _audit_failures(self) -> list[dict[str, Any]]:
        return [run for run in self._runs if run["built_at"] and not run["ok"]]

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._audit_failures() and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        for kind in ("json", "html"):
            if path := self._chosen.outputs.get(kind):
                from pytest_dataloader.report import data, html

                document = data.document(self._runs)
                try:
                    data.write(
                        path, data.dumps(document) if kind == "json" else html.page(document)
                    )
                    self._written.append(f"{kind.upper()} report: {path}")
                except OSError as error:
                    self._written.append(f"could not write {path}: {error}")
                    session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not (self._runs or self._written or self._chosen.audit):
            return
        from pytest_dataloader.report import data, terminal

        write = terminalreporter.write_line
        shown = set()
        for run in self._audit_failures():
            if (run["test"], data.verdict(run)) not in shown:
                shown.add((run["test"], data.verdict(run)))
                terminalreporter.write_sep("_", f"audit: {run['test']}", red=True, bold=True)
                write("\n\n".join([each["text"] for each in run["findings"]] or run["caveats"]))
        terminalreporter.write_sep("=", "dataloader: verdict and shared-memory peak")
        for line in [*terminal.table(self._runs, terminalreporter._screen_width), *self._written]:
            write(line)
        if self._chosen.audit:
            loaders = len({key for key, _ in self._audited})
            faulty = len({run["test"] for run in self._audit_failures()})
            write(f"audit: {faulty} of {loaders} loaders failed", red=bool(faulty), bold=True)
