"""Reads, from one rank's trace, the samples that reached the training loop in each epoch.

A loader that resumes reads samples that it never hands over, so its fetches are no guide. Each
batch that the loop got is matched with the fetch that made it, which knows its samples, indices
and ids. Where a wrapper changes the batches, their own rows stand in for the samples.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from pytest_dataloader.checks.evidence import MOSTLY, Inconclusive
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.protocol.samples import Fingerprints, Samples

#: The two names that a sample may have besides its fields.
ID, INDEX = "id", "index"


@dataclass(frozen=True)
class Row:
    """One sample."""

    fields: Fingerprints
    #: Its `ID` and its `INDEX`, where they are known.
    names: dict[str, object]

    def value(self, field: str) -> object:
        if field in self.names:
            return repr(self.names[field])
        return self.fields[field].digest if field in self.fields else None


Key = tuple[object, ...]


def keys(rows: Sequence[Row], fields: Sequence[str]) -> list[Key]:
    return [tuple(row.value(field) for field in fields) for row in rows]


def tell_apart(rows: Sequence[Row], fields: Sequence[str]) -> bool:
    return bool(fields) and len(set(keys(rows, fields))) >= MOSTLY * len(rows)


@dataclass(frozen=True)
class Epoch:
    batches: list[list[Row]]
    #: The loader ended it, and not the `batches` setting.
    whole: bool

    def rows(self, start: int = 0, end: int | None = None) -> list[Row]:
        """Of these batches."""
        return [row for batch in self.batches[start:end] for row in batch]


class Reading:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        #: The samples of each batch by its content, or None where several fetches fit it.
        self._made: dict[Key, list[Row] | None] = {}
        for fetch in trace.samples:
            if fetch.batch:
                rows, content = _rows_in(fetch), _content(fetch.batch)
                if self._made.setdefault(content, rows) != rows:
                    self._made[content] = None
        #: Whether the samples of every batch are known.
        self.is_matched = all(self._made.get(_content(each.batch)) for each in trace.deliveries)

    def epoch(self, number: int, matched: bool) -> Epoch:
        """Runs that are compared must agree on `matched`, since it decides the fields' names."""
        if matched and not self.is_matched:
            raise Inconclusive("the batches of a reference run could not be told apart")
        batches = []
        for each in self._trace.deliveries:
            if each.epoch == number and matched:
                batches.append(self._made[_content(each.batch)] or [])
            elif each.epoch == number:
                batches.append([Row(fields, {}) for fields in each.rows or [each.batch]])
        cut = any(each.cut_short for each in self._trace.passes if each.epoch == number)
        return Epoch(batches, whole=not cut)


def _content(batch: Fingerprints) -> Key:
    return tuple(fingerprint.digest for fingerprint in batch.values())


def _rows_in(fetch: Samples) -> list[Row]:
    rows = [Row(sample, {}) for sample in fetch.samples]
    for name, values in ((ID, fetch.ids), (INDEX, fetch.indices)):
        if len(values) == len(rows):
            for row, value in zip(rows, values, strict=True):
                row.names[name] = value
    return rows
