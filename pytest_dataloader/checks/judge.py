"""Asks the declared checks about a run. The runner calls this, and it starts no process."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_dataloader.checks import evidence, provenance, registry, text
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.codes import MEMORY
from pytest_dataloader.model.result import Finding

#: A few fields that cannot be compared say as much as all of them.
_MOST_OPAQUE = 3


def cause(trace: Trace) -> Finding | None:
    """What one run shows by itself: the one cause among all that went wrong in it."""
    for check in registry.trace_checks():
        if found := check.judge(trace):
            _complete(found, trace)
            return found
    return None


def _complete(found: Finding, trace: Trace) -> None:
    """Fills in what follows from how the run ended, where the check has not said otherwise."""
    if found.basis == "observed" and trace.finished:
        # Plain torch raises nothing here, but gives less than was asked for.
        found.basis = "compared"
    # The plugin ends a run that is over a memory limit, so its loop saw nothing.
    ended_by_plugin = found.code in MEMORY and not found._error
    if found.surfaced_as is None and not ended_by_plugin:
        found.surfaced_as = text.surfaced(trace)


def is_tried_alone(found: Finding) -> bool:
    return any(found.code in check.tried_alone for check in registry.trace_checks())


def comparing_checks_for(real: Trace) -> list[registry.ComparingCheck]:
    ignored = set(real.plan.settings.ignore)
    return [
        check
        for check in registry.comparing_checks()
        if check.applies(real) and not ignored.issuperset(check.codes)
    ]


def silent_faults(
    real: Trace, extra_runs: evidence.ExtraRuns, caveats: list[str]
) -> Iterator[Finding]:
    """For a run that ended well. Each finding costs runs, so take only as many as are needed."""
    caveats += _opaque_fields(real)
    for check in comparing_checks_for(real):
        try:
            for found in filter(None, check.compare(real, extra_runs, caveats)):
                # A check that says what the loop saw has also settled the rest.
                if found.surfaced_as is None:
                    found.basis, found.surfaced_as = "compared", "no error"
                    found.without_workers = bool(found.without_workers)
                provenance.name_indices(found, real)
                yield found
        except evidence.Inconclusive as reason:
            caveats.append(f"samples were not fully compared: {reason}")


def _opaque_fields(real: Trace) -> list[str]:
    kinds = {
        field: fingerprint.shown
        for sample in evidence.samples(real.samples)
        for field, fingerprint in sample.items()
        if fingerprint.kind == "opaque"
    }
    named = [f"{field} ({kind}) cannot be compared" for field, kind in kinds.items()]
    return named[:_MOST_OPAQUE]
