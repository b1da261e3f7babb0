"""The findings about random draws that repeat, between workers or between epochs.

`indexed.twins` and `streams.draws` detect these faults, and name the generators at fault.
"""

from __future__ import annotations

from collections.abc import Collection

from pytest_dataloader.checks import text
from pytest_dataloader.checks.evidence import is_global
from pytest_dataloader.checks.fixes import seeding
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding


def _culprits(trace: Trace, generators: list[str]) -> list[str]:
    """torch seeds the global generators well, so they repeat only if the user seeds them."""
    if stored := [path for path in generators if not is_global(path)]:
        return stored
    if generators and trace.loader.has_init:
        return ["worker_init_fn"]
    return [f"the seed of {path.strip('<>')}" for path in generators]


def duplicated(trace: Trace, generators: list[str], field: str, proof: str) -> Finding:
    culprits = _culprits(trace, generators)
    source = "after" if culprits == ["worker_init_fn"] else "from"
    return text.finding(
        "duplicate-randomness",
        trace,
        f"the workers draw the same random numbers {source} {text.first_few(culprits)}",
        proof,
        *seeding.Fix(trace, generators).paragraphs(),
        culprits=culprits,
        _field=field,
        _generators=generators,
    )


def frozen(
    trace: Trace, generators: list[str], field: str, places: int, alike: Collection[str] = ()
) -> Finding:
    """The generators in `alike` must go on drawing the same in all workers."""
    culprits = _culprits(trace, generators)
    sentence = "every epoch repeats the same draws"
    if generators:
        sentence += f" of {text.first_few(culprits)}"
        fix = seeding.Fix(trace, generators, alike).paragraphs()
    else:
        fix = [
            "What the dataset changes while it is read stays in the workers' copies, which are "
            "thrown away.",
            *seeding.for_unseen_generator(trace),
        ]
    return text.finding(
        "frozen-randomness",
        trace,
        sentence,
        f"With no workers, {field} changes between epochs at {places} places. With workers it "
        "changes at none.",
        *fix,
        culprits=culprits,
        _field=field,
        _generators=generators,
    )
