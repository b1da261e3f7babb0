"""The two kinds of check, and the functions that ask all checks about a run.

Each module of this package is a plugin, as a user's `conftest.py` is. It declares its checks by
returning them from `pytest_dataloader_checks`, and no other list of them is kept.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass

from pytest_dataloader import hookspecs
from pytest_dataloader.checks import evidence, provenance, text
from pytest_dataloader.checks.evidence import ExtraRuns
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.codes import CODES, MEMORY
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.model.result import Finding

#: A few fields that cannot be compared say as much as all of them.
_MOST_OPAQUE = 3


@dataclass
class Check:
    """Judges what was recorded of a run, and starts no process."""

    #: The code of its findings, or several. A code is lower-case words with hyphens between them.
    codes: str | Sequence[str]
    find: Callable[[Trace], Finding | None]
    _: KW_ONLY
    #: False: it is asked about each loader of a run that ended well. True: it is asked about any
    #: run, and the first such check that finds something names the cause of all that went wrong.
    is_cause: bool = False
    #: The lowest is asked first. Causes go before their symptoms: limits from 10, CUDA at 40,
    #: start-up from 50, errors and crashes from 60, hangs from 70, and all the rest from 80.
    order: int = 55
    #: The codes for which the run is repeated with no workers, to say whether it needs them.
    tried_alone: Sequence[str] = ()

    def __post_init__(self) -> None:
        self.codes = _codes_from(self.codes)


@dataclass
class ComparingCheck:
    """Looks for a fault that raises nothing, in a run that ended well, with extra runs."""

    codes: str | Sequence[str]
    #: Is given the cell's run, the maker of extra runs, and a list to add caveats to.
    find: Callable[[Trace, ExtraRuns, list[str]], Iterable[Finding | None]]
    _: KW_ONLY
    #: Each costs runs, so the likeliest cause is the lowest, and the first finding ends the search.
    order: int
    #: Whether there is anything to look for in this loader's run.
    applies: Callable[[Trace], bool]

    def __post_init__(self) -> None:
        self.codes = _codes_from(self.codes)


def _codes_from(given: str | Sequence[str]) -> tuple[str, ...]:
    codes = (given,) if isinstance(given, str) else tuple(given)
    for code in codes:
        if not (isinstance(code, str) and re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", code)):
            raise UsageError(f"{code!r} cannot be a finding code: write one such as 'huge-batch'")
    return codes


def all_checks() -> list[Check | ComparingCheck]:
    return sorted(hookspecs.checks(), key=lambda check: check.order)


def _cause_checks() -> list[Check]:
    return [check for check in all_checks() if isinstance(check, Check) and check.is_cause]


def cause(trace: Trace) -> Finding | None:
    """What one run shows by itself: the one cause among all that went wrong in it."""
    for check in _cause_checks():
        if found := check.find(trace):
            _take_over(found, check, trace)
            if found.basis == "observed" and trace.finished:
                # Plain torch raises nothing here, but gives less than was asked for.
                found.basis = "compared"
            # The plugin ends a run that is over a memory limit, so its loop saw nothing.
            ended_by_plugin = found.code in MEMORY and not found._error
            if found.surfaced_as is None and not ended_by_plugin:
                found.surfaced_as = text.surfaced(trace)
            return found
    return None


def _take_over(found: Finding, check: Check | ComparingCheck, trace: Trace) -> None:
    """Fills in what a check need not say itself."""
    if not (isinstance(found, Finding) and found.code in (*check.codes, *CODES)):
        raise UsageError(
            f"the check for {' and '.join(check.codes)} must return a Finding with that code, or "
            f"None, and not {getattr(found, 'code', found)!r:.80}"
        )
    if not found.conditions:
        text.locate(found, trace)


def is_tried_alone(found: Finding) -> bool:
    return any(found.code in check.tried_alone for check in _cause_checks())


def silent_checks_for(real: Trace) -> list[Check | ComparingCheck]:
    ignored = {*real.plan.settings.ignore, *real.plan.unsought}
    return [
        check
        for check in all_checks()
        if (check.applies(real) if isinstance(check, ComparingCheck) else not check.is_cause)
        and not ignored.issuperset(check.codes)
    ]


def silent_faults(real: Trace, extra_runs: ExtraRuns, caveats: list[str]) -> Iterator[Finding]:
    """For a run that ended well. Each finding costs runs, so take only as many as are needed."""
    caveats += _opaque_fields(real)
    for check in silent_checks_for(real):
        try:
            for found in filter(None, _ask(check, real, extra_runs, caveats)):
                _take_over(found, check, real)
                # A check that says what the loop saw has also settled the rest.
                if found.surfaced_as is None:
                    found.basis, found.surfaced_as = "compared", "no error"
                    if isinstance(check, ComparingCheck):
                        found.without_workers = bool(found.without_workers)
                provenance.name_indices(found, real)
                yield found
        except evidence.Inconclusive as reason:
            caveats.append(f"samples were not fully compared: {reason}")


def _ask(
    check: Check | ComparingCheck, real: Trace, extra_runs: ExtraRuns, caveats: list[str]
) -> Iterable[Finding | None]:
    if isinstance(check, Check):
        return [check.find(real)]
    return check.find(real, extra_runs, caveats)


def _opaque_fields(real: Trace) -> list[str]:
    kinds = {
        field: fingerprint.shown
        for sample in evidence.samples(real.samples)
        for field, fingerprint in sample.items()
        if fingerprint.kind == "opaque"
    }
    named = [f"{field} ({kind}) cannot be compared" for field, kind in kinds.items()]
    return named[:_MOST_OPAQUE]


def advise(found: Finding, trace: Trace) -> None:
    """Lets each library's plugin, and the user's, put in its own fix."""
    hookspecs.hooks().pytest_dataloader_advise(finding=found, trace=trace)
