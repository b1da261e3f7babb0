"""Groups a dataset's bad samples by cause, and writes a finding for each group."""

from __future__ import annotations

import re
from collections.abc import Sequence

from pytest_dataloader.checks import text
from pytest_dataloader.features.scan.journal import Part
from pytest_dataloader.features.scan.result import BadSample
from pytest_dataloader.features.scan.tally import Found
from pytest_dataloader.model.codes import link_to
from pytest_dataloader.model.places import Frame
from pytest_dataloader.model.result import Finding
from pytest_dataloader.model.units import count

_MOST_SHOWN = 10
#: What differs between messages of one cause: quoted text, paths and numbers.
_PARTICULARS = re.compile(r"""'[^']*'|"[^"]*"|\S*[/\\]\S*|\w*\d\w*""")
_LEAVE_OUT = "or leave them out with a Subset"
_FIXES = {
    "dataset-error": f"Mend or replace these records, {_LEAVE_OUT}.",
    "hidden-error": "The dataset catches this error, so training silently goes without these "
    "records. Mend them, or leave them out. If that is meant, ignore hidden-error.",
    "worker-crash": f"Try these records with the library in the last frame, {_LEAVE_OUT}.",
    "hang": "Find what the last frame waits for. If it is only slow, raise `stall`.",
    "odd-sample": f"Convert these samples in the dataset, {_LEAVE_OUT}. If they are meant to "
    "differ, ignore odd-sample.",
}
_FIX_FOR_ALL = (
    "No sample could be read, so the cause is not in single records. Check that the data is "
    "mounted and that its path is right, from this folder and on this machine."
)


def findings_of(found: Sequence[Found], part: Part, *, gave_no_sample: bool) -> list[Finding]:
    """The largest group comes first."""
    groups: dict[tuple[str, ...], list[Found]] = {}
    for each in found:
        groups.setdefault(_kind_of(each), []).append(each)
    stacks = {
        each.fault.place: each.fault.frames for each in found if each.fault and each.fault.frames
    }
    findings = []
    for group in sorted(groups.values(), key=len, reverse=True):
        fault = group[0].fault
        frames = (fault.frames or stacks.get(fault.place, [])) if fault else []
        fix = _FIX_FOR_ALL if gave_no_sample else _FIXES[group[0].sample.code]
        findings.append(
            _finding([each.sample for each in group], part, [Frame(*each) for each in frames], fix)
        )
    return findings


def _kind_of(found: Found) -> tuple[str, ...]:
    cause = found.sample.cause
    if not found.fault:
        # The field, and the aspect of it.
        return tuple(re.split(r" (has \w+|holds|lacks)", cause, maxsplit=1)[:2])
    return found.fault.code, found.fault.place, _PARTICULARS.sub("", cause)


def _finding(samples: list[BadSample], part: Part, frames: list[Frame], fix: str) -> Finding:
    first = samples[0]
    where = f" of {part.label}" if part.label else ""
    found = Finding(
        first.code,
        f"{count(len(samples), 'sample')}{where}: {first.cause}",
        fixes=[fix],
        link=link_to(first.code),
        indices=[sample.index for sample in samples],
        files=list(dict.fromkeys(file for sample in samples for file in sample.files)),
        ids=[sample.id for sample in samples if sample.id is not None],
        basis="compared" if first.code == "odd-sample" else "observed",
    )
    rows = [_row(sample, part, first.cause) for sample in samples[:_MOST_SHOWN]]
    if len(samples) > _MOST_SHOWN:
        rows.append(f"and {len(samples) - _MOST_SHOWN:,} more")
    found.evidence += filter(None, [text.block(*rows), text.block(*text.stack(frames))])
    return found


def _row(sample: BadSample, part: Part, said: str) -> str:
    words = [f"item {sample.index}" if part.stream else f"dataset[{sample.index!r}]"]
    if sample.record:
        words.append(f"= {sample.record}")
    if sample.id is not None:
        words.append(f"id {sample.id}")
    words += sample.files
    if sample.cause != said and not any(file in sample.cause for file in sample.files):
        words.append(f"({sample.cause})")
    return "  ".join(words)
