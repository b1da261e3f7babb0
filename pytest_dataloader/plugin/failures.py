"""Shortens the repeats in pytest's FAILURES section. `Summary` calls it, on the xdist controller.

It works on copies, and only while the summary is printed. So the JUnit file and other plugins'
reports keep the whole text, and a pointer always leads to a failure that stands above it.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import pytest

from pytest_dataloader.plugin.stash import runs_on
from pytest_dataloader.report.repeats import Repeats


@contextlib.contextmanager
def repeats_shortened(terminalreporter: Any) -> Iterator[None]:
    failed = terminalreporter.stats.get("failed", [])
    whole = list(failed)
    # With --tb=no there is no section to point to.
    if terminalreporter.config.option.tbstyle != "no":
        repeats = Repeats()
        failed[:] = [_shortened(report, repeats) for report in whole]
    try:
        yield
    finally:
        failed[:] = whole


def _shortened(report: pytest.TestReport, repeats: Repeats) -> pytest.TestReport:
    crash = getattr(report.longrepr, "reprcrash", None)
    if crash is None:
        return report
    for run in runs_on(report):
        whole = "\n\n".join(found["text"] for found in run["findings"])
        # A test may also fail by an assertion of its own, which is left as it is.
        if whole and whole == crash.message:
            return _with_text(report, repeats.text_of(run, report.head_line or report.nodeid))
    return report


def _with_text(report: pytest.TestReport, text: str) -> pytest.TestReport:
    failure: Any = copy.deepcopy(report.longrepr)
    failure.reprcrash.message = text
    failure.reprtraceback.reprentries[-1].lines = text.split("\n")
    shortened = copy.copy(report)
    shortened.longrepr = failure
    return shortened
