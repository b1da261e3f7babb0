"""Puts the taps into a trainer or a worker."""

from __future__ import annotations

from pytest_dataloader.child.taps import fetching, reporter, starts
from pytest_dataloader.protocol.setup import ProcessSetup
from pytest_dataloader.system.interpreter import make_importable


def join_run(setup: ProcessSetup) -> None:
    if reporter.attach(setup):
        fetching.install()
        if setup.plan.experiment.trace_starts:
            starts.install()
        make_importable(setup.module_files)
