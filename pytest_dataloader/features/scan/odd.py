"""Tells which samples are odd: those with a trait that nearly all others lack, or not finite.

What varies freely, such as the length of a text, has no usual value, and makes no sample odd.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from pytest_dataloader.features.scan.journal import Trait

#: Fewer samples than this have no usual value.
_FEWEST = 8
#: The share of samples that may be odd in one aspect, though a single one always may.
_RARE = 0.05
#: Many different rare sizes are most often a natural spread below a cap, so they must be rarer.
_RARE_IF_SPREAD, _FEW_VALUES = 0.01, 2
#: These bound the counts. An aspect with more values than this is spread in any case.
_MOST_ASPECTS, _MOST_VALUES = 5000, 256
_OTHER = "another value"
_FINITE = "finite"

#: A field, and an aspect of it.
Aspect = tuple[str, str]


class TraitCounts:
    def __init__(self) -> None:
        self.by_aspect: dict[Aspect, Counter[str]] = {}

    def add(self, traits: Sequence[Trait], samples: int) -> None:
        for name, aspect, value in traits:
            counts = self.by_aspect.get((name, aspect))
            if counts is None:
                if len(self.by_aspect) >= _MOST_ASPECTS:
                    continue
                counts = self.by_aspect[name, aspect] = Counter()
            counts[value if value in counts or len(counts) < _MOST_VALUES else _OTHER] += samples


class Norms:
    """The usual value of each aspect that has one."""

    def __init__(self, counts: TraitCounts) -> None:
        self._counts = counts.by_aspect
        usual = {aspect: _usual(aspect[1], values) for aspect, values in self._counts.items()}
        self._usual = {aspect: value for aspect, value in usual.items() if value is not None}

    @property
    def are_ever_broken(self) -> bool:
        return any(len(self._counts[aspect]) > 1 for aspect in self._usual)

    def caveats(self) -> Iterator[str]:
        for (name, aspect), values in self._counts.items():
            if aspect == "numbers" and (name, aspect) not in self._usual:
                many = values.total() - values[_FINITE]
                yield (
                    f"{name} is not finite in {many:,} of {values.total():,} samples, which is "
                    "taken to be meant"
                )

    def breach(self, traits: Sequence[Trait]) -> str | None:
        """How a sample with these traits is odd. The outermost field comes first."""
        for name, aspect, value in traits:
            usual = self._usual.get((name, aspect), value)
            # JSON writes 3.0 as 3, and torch collates that among floats.
            if value != usual and (aspect, value, usual) != ("type", "int", "float"):
                return f"{name} {self._difference(name, aspect, value, traits)}"
        return None

    def _difference(self, name: str, aspect: str, value: str, traits: Sequence[Trait]) -> str:
        usual = self._usual[name, aspect]
        if aspect == "numbers":
            return f"holds {value}"
        if aspect == "keys":
            return _difference_in_keys(set(value.split("\t")), set(usual.split("\t")))
        if aspect == "dimensions" or aspect.startswith("size"):
            own = {(field, each): value for field, each, value in traits}
            aspect, value, usual = "shape", _shape(name, own), _shape(name, self._usual)
        return f"has {aspect} {value}, and nearly all others have {usual}"


def _usual(aspect: str, values: Counter[str]) -> str | None:
    samples = values.total()
    if aspect == "numbers":
        # An attention mask holds infinities, and a missing label may be NaN, in most samples.
        return _FINITE if 2 * values[_FINITE] >= samples else None
    ((commonest, times),) = values.most_common(1)
    is_size = aspect == "length" or aspect.startswith("size")
    rare = _RARE_IF_SPREAD if is_size and len(values) - 1 > _FEW_VALUES else _RARE
    is_usual = samples >= _FEWEST and samples - times <= max(1, rare * samples)
    return commonest if is_usual and commonest != _OTHER else None


def _shape(name: str, values: dict[Aspect, str]) -> str:
    """A size that has no usual value is shown as a star."""
    if (rank := values.get((name, "dimensions"))) is None:
        return "another"
    sizes = [values.get((name, f"size {number} of {rank}"), "*") for number in range(int(rank))]
    return f"[{', '.join(sizes)}]"


def _difference_in_keys(own: set[str], usual: set[str]) -> str:
    if lacking := sorted(usual - own - {""}):
        return f"lacks {', '.join(lacking)}, which nearly all others have"
    return f"has {', '.join(sorted(own - usual))}, which nearly all others lack"
