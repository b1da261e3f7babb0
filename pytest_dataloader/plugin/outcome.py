"""Puts a test's runs on its report, which is what xdist and the JUnit file get."""

from __future__ import annotations

import pytest

from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.result import LoaderFailure
from pytest_dataloader.report.data import Json, verdict


def add_properties(item: pytest.Item, runs: list[Json]) -> None:
    for run in runs:
        values = {
            "cell": run["cell"]["id"],
            "verdict": verdict(run),
            "batches": run["batches"],
            "shm_backend": run["shm"]["backend"],
            "shm_limit": run["shm"]["limit"],
            "shm_peak": run["shm"]["peak"],
            "caveats": "; ".join(run["caveats"]) or None,
        }
        item.user_properties += [(f"dl_{k}", v) for k, v in values.items() if v is not None]


def amend(report: pytest.TestReport, call: pytest.CallInfo[None], runs: list[Json]) -> None:
    vars(report)["dataloader_runs"] = runs
    caught = call.excinfo
    if report.failed and caught and isinstance(caught.value, LoaderFailure | UsageError):
        # The text says it all. A traceback would show only the test and the plugin.
        short = caught.getrepr(style="value", chain=False)
        if short.reprcrash:
            short.reprcrash.message = str(caught.value)
        report.longrepr = short
