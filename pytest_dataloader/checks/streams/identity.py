"""Which fields tell one sample of a stream from another, judged by two runs with no workers."""

from __future__ import annotations

import itertools
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from pytest_dataloader.checks.evidence import MOSTLY, digest
from pytest_dataloader.protocol.samples import Fingerprints

Key = tuple[int | None, ...]
#: Two noisy copies of a sample are at most this far apart, against two different samples.
_NEAR = 0.3
#: The mean distance of fewer pairs than this is itself noise.
_FEWEST_PAIRS = 8
#: Two lists that share this much of their values hold the same data in another order.
SAME_DATA = 0.5


def values(samples: Sequence[Fingerprints], field: str) -> list[int | None]:
    return [digest(sample, field) for sample in samples]


def overlap(one: Sequence[object], other: Sequence[object]) -> float:
    """The share of the smaller one's distinct values that the other has too."""
    left, right = set(one), set(other)
    return len(left & right) / max(1, min(len(left), len(right)))


def mostly_distinct(items: Sequence[object]) -> bool:
    return len(set(items)) >= MOSTLY * len(items)


def is_reordering(one: Sequence[object], other: Sequence[object]) -> bool:
    return mostly_distinct(one) and overlap(one, other) >= SAME_DATA


def _is_stable(one: list[int | None], other: list[int | None], *, whole: bool) -> bool:
    if whole:
        return Counter(one) == Counter(other)
    return one[: len(other)] == other[: len(one)] or is_reordering(one, other)


def stays_near(pairs: Sequence[tuple[Fingerprints, Fingerprints]], field: str) -> bool:
    """Whether a noisy field follows the sample that it belongs to, and is not pure noise."""
    levels = [
        (one[field].level, other[field].level)
        for one, other in pairs
        if field in one and field in other
    ]
    known = [(one, other) for one, other in levels if one is not None and other is not None]
    if len(known) < _FEWEST_PAIRS:
        return False
    half = len(known) // 2
    near = statistics.fmean(abs(one - other) for one, other in known)
    far = statistics.fmean(abs(known[n][0] - known[n - half][1]) for n in range(len(known)))
    return near < _NEAR * far


def _is_clock(first: Sequence[Fingerprints], second: Sequence[Fingerprints], field: str) -> bool:
    times = [sample[field].level for sample in [*first, *second] if field in sample]
    return all(a is not None and b is not None and a <= b for a, b in itertools.pairwise(times))


@dataclass(frozen=True)
class Identity:
    #: The fields that vary between samples, and not between runs.
    fields: list[str]
    #: The fields whose content is random.
    noisy: list[str]
    #: Whether samples that agree in `fields` are the same data. A running number beside pure
    #: noise does not make them so.
    trusted: bool

    @classmethod
    def of(
        cls, first: Sequence[Fingerprints], second: Sequence[Fingerprints], *, whole: bool
    ) -> Identity:
        """`whole` says that both runs reached the end of the stream."""
        fields, noisy = [], []
        for field in dict.fromkeys(field for sample in first for field in sample):
            one, other = values(first, field), values(second, field)
            if len(set(one)) <= 1:
                continue
            if _is_stable(one, other, whole=whole):
                fields.append(field)
            elif not _is_clock(first, second, field):
                noisy.append(field)
        made = cls(fields, noisy, trusted=bool(fields) and not noisy)
        if not fields or not noisy:
            return made
        keys, by_key = made.keys(first), dict(zip(made.keys(second), second, strict=True))
        pairs = [(one, by_key[key]) for key, one in zip(keys, first, strict=True) if key in by_key]
        named = any(first[0][field].kind != "number" for field in fields if field in first[0])
        anchored = named or any(stays_near(pairs, field) for field in noisy)
        return cls(fields, noisy, trusted=anchored and mostly_distinct(keys))

    def keys(self, samples: Sequence[Fingerprints]) -> list[Key]:
        return [tuple(digest(sample, field) for field in self.fields) for sample in samples]
