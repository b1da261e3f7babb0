"""Says how much of a dataset a run left unread, and how to read it all.

A pass says nothing of the samples that were never read, and one bad file among them ends training.
"""

from __future__ import annotations

import shlex
import sys
from collections.abc import Iterator
from dataclasses import replace

from pytest_dataloader.checks.trace import RECENT_BATCHES, Trace
from pytest_dataloader.model.origins import from_here
from pytest_dataloader.model.redaction import redact_command
from pytest_dataloader.model.units import count
from pytest_dataloader.objects.loaders import sources
from pytest_dataloader.protocol.job import Job, Target


def caveats_of(job: Job, trace: Trace, *, stopped: bool) -> Iterator[str]:
    """`stopped` says that the run ended at a finding which is ignored."""
    if job.script:
        return
    cut = {each.loader for each in trace.passes if each.cut_short}
    numbers = [trace.current] if stopped else sorted(cut)
    shares = [share for number in numbers if (share := _share(trace, number))]
    if shares:
        yield f"only {' and '.join(shares)} were read; to read all: {_scan_command(job)}"


def _share(trace: Trace, number: int) -> str | None:
    info = trace.loaders.get(number)
    if info is None or replace(trace, current=number).is_host:
        return None
    if info.foreign:
        return f"{count(trace.batches_from[number], 'batch', 'batches')} of {info.name}"
    own = [batch for batch in trace.batches if batch.place.loader == number]
    read = len(
        {
            (info.stream and batch.place.worker, repr(index))
            for batch in own
            for index in batch.indices
        }
    )
    if len(trace.batches) == RECENT_BATCHES and own:
        # The earlier batches are no longer known, and are taken to be like these.
        read = read * max(len(own), trace.batches_from[number]) // len(own)
    of = f" of {info.label}" if info.label else ""
    total = trace.dataset_lengths.get(number)
    if not total:
        return f"{count(read, 'sample')}{of or (' of the stream' if info.stream else '')}"
    if read >= total:
        return None
    return f"{read:,} of the {total:,} samples{of} ({_percent(read / total)})"


def _percent(share: float) -> str:
    return "under 0.1%" if share < 0.001 else f"{int(1000 * share) / 10:g}%"


def _scan_command(job: Job) -> str:
    source = job.source
    if isinstance(source, Target):
        file = job.surroundings.module_files.get(source.module)
        words = [f"{from_here(file) if file else source.module}:{source.attribute}"]
        for name, typed in source.arguments.items():
            words += ["--arg", f"{name}={typed}"]
        return f"pytest-dataloader scan {redact_command(words)}"
    if sources.is_function(source):
        module = sys.modules.get(getattr(source, "__module__", ""))
        name, file = getattr(source, "__name__", ""), getattr(module, "__file__", None)
        if file and getattr(module, name, None) is source:
            return f"pytest-dataloader scan {shlex.quote(f'{from_here(file)}:{name}')}"
    return "dl.scan(source), or pytest-dataloader scan FILE:FUNCTION"
