"""Runs a scan for `dl.scan`, and gives it the form of a cell's result for the reports."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

from pytest_dataloader.features.scan import options, run
from pytest_dataloader.features.scan.result import Scan
from pytest_dataloader.model.cell import Cell
from pytest_dataloader.model.output_paths import Kind, output_path
from pytest_dataloader.model.result import LoaderFailure, Result
from pytest_dataloader.model.units import count
from pytest_dataloader.plugin.item_runner import ItemRunner
from pytest_dataloader.protocol.job import Job
from pytest_dataloader.runner import results


def scan_in_test(
    runner: ItemRunner,
    job: Job,
    cell: Cell,
    journal: str | os.PathLike[str] | None,
    limit: int | None,
) -> tuple[Scan | None, Result]:
    """There is no scan if the source cannot be built."""
    __tracebackhide__ = True
    asked = options.Options(output_path(journal, "journal", Path.cwd(), Kind.JOURNAL), limit)
    nodeid = str(runner.item.nodeid)
    with runner.caller("scan") as caller:

        def progress(read: int, wanted: int | None, failed: int) -> None:
            if caller.progress:
                share = f"{read:,} of {wanted:,}" if wanted else f"{read:,}"
                caller.progress(f"{share} samples, {failed:,} failed")

        try:
            scanned = run.scan(
                runner.with_surroundings(job), cell, runner.settings, asked, caller, progress
            )
        except LoaderFailure as failure:
            return None, replace(failure.result, nodeid=nodeid)
    scan, trace = scanned.scan, scanned.trace
    caveats = (
        scan.caveats
        if scan.complete
        else [f"the scan read only {count(scan.read, 'sample')}", *scan.caveats]
    )
    result = results.result_of(trace, [], caveats, trace.seconds)
    return scan, replace(result, findings=scan.findings, nodeid=nodeid)
