"""Finds the sample that made a batch fail to collate. Runs in the process that collated."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from pytest_dataloader.objects.graph import is_a, is_array, is_tensor
from pytest_dataloader.objects.structure import leaves

#: Each field's type, element type and shape.
Outline = dict[str, tuple[str, str, str]]
_ABSENT = ("missing", "", "")
#: Each trial collates the whole batch again.
_TRIALS = 64


def outline(sample: Any) -> Outline:
    fields = {}
    for path, value in leaves(sample, "sample", 256):
        kind = type(value).__name__
        if (is_tensor(value) and not value.is_nested) or is_array(value):
            fields[path] = (kind, str(value.dtype), f"of shape {list(value.shape)}")
        else:
            fields[path] = (kind, "", f"of length {len(value)}" if is_a(value, list) else "")
    return fields


def _say(description: tuple[str, str, str]) -> str:
    kind, dtype, shape = description
    return " ".join(part for part in (dtype.removeprefix("torch."), kind, shape) if part)


def _minority(
    outlines: list[Outline], known_good: Outline | None, detail: int
) -> tuple[int, int, str] | None:
    """A sample that differs in the first `detail` parts, how many do, and the difference."""
    keys = [frozenset((path, d[:detail]) for path, d in each.items()) for each in outlines]
    votes = Counter(keys * 2)
    if known_good:  # settles a tie, as in a batch of two
        votes[frozenset((path, d[:detail]) for path, d in known_good.items())] += 1
    usual_key = votes.most_common(1)[0][0]
    odd = [position for position, key in enumerate(keys) if key != usual_key]
    if not odd:
        return None
    differing, usual = outlines[odd[0]], outlines[keys.index(usual_key)]
    path = next(
        path
        for path in [*differing, *usual]
        if differing.get(path, _ABSENT)[:detail] != usual.get(path, _ABSENT)[:detail]
    )
    if path not in usual and path == "sample":
        return (
            odd[0],
            len(odd),
            f"it is {_say(differing[path])}, and the others have {', '.join(usual)}",
        )
    mine, theirs = _say(differing.get(path, _ABSENT)), _say(usual.get(path, _ABSENT))
    return odd[0], len(odd), f"{path} is {mine} there, and {theirs} in the others"


def find_odd(
    samples: Sequence[Any], collate: Callable[[Any], Any], known_good: Outline | None
) -> tuple[int | None, str] | None:
    """The odd sample's position, or None if many differ; and how it differs."""
    outlines = [outline(sample) for sample in samples]
    by_shape = None
    for detail in (1, 2, 3):
        if found := _minority(outlines, known_good, detail):
            position, many, difference = found
            if 2 * many <= len(samples) and (detail == 1 or many == 1):
                return position, difference
            by_shape = (position if 2 * many <= len(samples) else None, difference)
    if 2 < len(samples) <= _TRIALS:
        for position in range(len(samples)):
            try:
                collate([*samples[:position], *samples[position + 1 :]])
            except Exception:
                continue
            return position, "the batch collates without it"
    return by_shape
