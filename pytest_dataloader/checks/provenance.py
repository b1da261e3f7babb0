"""Tells where the sample at fault came from: its record, its files and its id."""

from __future__ import annotations

from typing import Any

from pytest_dataloader.checks import text
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.result import Finding
from pytest_dataloader.protocol.faults import Provenance
from pytest_dataloader.protocol.ledger import Rows


def facts(sample: Provenance | None) -> dict[str, Any]:
    """The fields of a finding."""
    if not sample:
        return {}
    return {"files": list(sample.files), "ids": [] if sample.id is None else [sample.id]}


def evidence(sample: Provenance | None) -> str | None:
    if not sample:
        return None
    lines = [f"file:   {file}" for file in sample.files]
    if sample.record:
        lines.insert(0, f"record: {sample.record}")
    if sample.id is not None:
        lines.insert(0, f"id:     {sample.id}")
    return text.block(*lines)


def name_indices(found: Finding, trace: Trace) -> None:
    """Adds the ids of the indices that a comparison found at fault."""
    by_index = {
        repr(index): name
        for event in trace.all(Rows)
        for index, name in zip(event.indices, event.ids, strict=False)
    }
    ids = [by_index[repr(index)] for index in found.indices if repr(index) in by_index]
    if ids and not found.ids:
        found.ids = ids
        found.notes.append(f"The ids of these samples: {text.listed(ids)}")
