"""Puts a test's runs on its report, which is what xdist and the JUnit file get.

`pytest_runtest_makereport` calls this in the test's process. A report may cross to the xdist
controller, so it is given only builtin types.
"""

from __future__ import annotations

import pytest

from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.redaction import redact
from pytest_dataloader.model.result import LoaderFailure
from pytest_dataloader.plugin.stash import put_runs_on
from pytest_dataloader.report.data import Json, verdict


def add_properties(item: pytest.Item, runs: list[Json]) -> None:
    for run in runs:
        values = {
            "cell": run["cell"]["id"],
            "verdict": verdict(run),
            "batches": run["batches"],
            "ranks": run["ranks"],
            "shm_backend": run["shm"]["backend"],
            "shm_limit": run["shm"]["limit"],
            "shm_peak": run["shm"]["peak"],
            "caveats": "; ".join(run["caveats"]) or None,
        }
        for name, value in values.items():
            if value is not None:
                item.user_properties.append((f"dl_{name}", value))


def amend(report: pytest.TestReport, call: pytest.CallInfo[None], runs: list[Json]) -> None:
    put_runs_on(report, runs)
    if report.when == "call" and report.passed and runs and all(run["skipped"] for run in runs):
        # The test has run to its end, since a later call may have been of another loader.
        file, line, _ = report.location
        report.outcome = "skipped"
        report.longrepr = file, (line or 0) + 1, f"Skipped: {runs[0]['skipped']}"
    caught = call.excinfo
    if report.failed and caught and isinstance(caught.value, LoaderFailure | UsageError):
        # The text says it all. A traceback would show only the test and the plugin.
        short = caught.getrepr(style="value", chain=False)
        if short.reprcrash:
            short.reprcrash.message = redact(str(caught.value))
        for entry in short.reprtraceback.reprentries:
            entry.lines = [redact(line) for line in entry.lines]
        report.longrepr = short
