"""The faults that raise nothing, found by comparing a run that ended well with extra runs."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_dataloader.checks import evidence as ev
from pytest_dataloader.checks import indexed, streams
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding


def diagnose(real: Trace, extra_runs: ev.ExtraRuns, caveats: list[str]) -> Iterator[Finding]:
    """Likeliest cause first. Each costs runs, so take only as many as are needed."""
    opaque = {
        field: each.shown
        for sample in ev.samples(real.samples)
        for field, each in sample.items()
        if each.kind == "opaque"
    }
    caveats += [f"{field} ({kind}) cannot be compared" for field, kind in list(opaque.items())[:3]]
    check = streams.check if real.loader.stream else indexed.check
    try:
        for found in filter(None, check(real, extra_runs, caveats)):
            found.without_workers, found.surfaced_as = False, "no error"
            found.basis = "compared"
            yield found
    except ev.Inconclusive as reason:
        caveats.append(f"samples were not fully compared: {reason}")
