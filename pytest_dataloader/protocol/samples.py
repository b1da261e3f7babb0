"""Events for the checks that compare runs: samples, generators and attributes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from pytest_dataloader.model.places import Place

Form = Literal["tensor", "array", "object"]


class Fingerprint(NamedTuple):
    """The fingerprint of one field of a sample."""

    digest: int
    kind: str  # "number", "text", "array" or "opaque"
    shown: str
    #: The mean of its numbers. A noisy copy of a sample stays near it; another sample does not.
    level: float | None = None
    #: Where it holds fractions: the sum of its values' logarithms under fixed random weights, and
    #: how far rounding may move that sum. It stands in for the values, which are too many to send.
    projection: float | None = None
    rounding: float = 0.0

    def differs_by_rounding(self, other: Fingerprint) -> bool:
        if self.projection is None or other.projection is None:
            return False
        # With equal sums, it is a sign, the shape or the dtype that differs.
        return 0 < abs(self.projection - other.projection) <= min(self.rounding, other.rounding)

    def shown_beside(self, other: Fingerprint | None) -> str:
        """As `shown`, but never the same text as another value's."""
        if other is None or other.digest == self.digest or other.shown != self.shown:
            return self.shown
        if self.kind == "number" and self.level != other.level:
            return repr(self.level)
        return f"{self.shown} (checksum {self.digest:x})"


Fingerprints = Mapping[str, Fingerprint]


@dataclass(frozen=True)
class Samples:
    """Fingerprints from one fetch."""

    place: Place
    request: Any
    indices: tuple[Any, ...]
    samples: tuple[Fingerprints, ...]
    #: The rows of samples that look like ready-made batches.
    rows: tuple[Fingerprints, ...] = ()
    batch: Fingerprints | None = None
    #: What `sample_id` calls them. It is sent only with `batch`.
    ids: tuple[str, ...] = ()
    #: How many threads torch had for the fetch.
    threads: int = 1


#: Begins the name of a generator that a local variable holds, and that has no path.
LOCAL = "the variable "


class GeneratorHome(NamedTuple):
    """What a fix must know to seed a generator."""

    #: The path of the object to seed: the generator, or the library's pipeline that holds it.
    owner: str
    kind: str  # a name that `checks.data.randomness` knows
    #: The module whose global it is reached through.
    module: str | None = None
    #: The user's iterable dataset that draws from it, and that one's path if it holds it.
    stream_class: str | None = None
    stream: str | None = None


@dataclass(frozen=True)
class Generators:
    """Digests of the random generators' states, before the fetch that `place` names."""

    place: Place
    states: dict[str, int]
    homes: dict[str, GeneratorHome] = field(default_factory=dict)


@dataclass(frozen=True)
class LateDraw:
    """A fetch in which generators drew that had stood still during the first."""

    fetch: Samples
    paths: tuple[str, ...]


@dataclass(frozen=True)
class FirstDraws:
    """A stream's generator that stood still during the first fetch, and has drawn since."""

    place: Place
    path: str
    #: The worker's samples before the first for which it drew.
    samples_before: int
    #: Its states after its first two such samples. Workers' batches need not end at the same draw.
    states: tuple[int, ...]


class Shareable(NamedTuple):
    """A changing attribute whose old and new values would fit one shared tensor."""

    holder_class: str
    #: How it is read back: "number", "list", "tuple", "array" or "tensor".
    form: str
    #: Whether it holds Python floats, which torch would round to 32 bits.
    floats: bool = False


@dataclass(frozen=True)
class Attributes:
    """Digests of the dataset's attributes: the trainer's changed ones, or all of a worker's."""

    place: Place
    digests: dict[str, int]
    shown: dict[str, str] = field(default_factory=dict)
    shareable: dict[str, Shareable] = field(default_factory=dict)
    #: For a change that no callback of the test made: each old digest, and each new value's pickle.
    were: dict[str, int] = field(default_factory=dict)
    values: dict[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True)
class SharedOffsets:
    """Files that the trainer holds open, and whose position the workers moved."""

    paths: tuple[str, ...]


# Events about memory that samples share.


@dataclass(frozen=True)
class Overlap:
    """Several samples of this batch have a part in common. It may be a constant."""

    place: Place
    samples: int
    #: It is two batches in a row, of one worker, that may have it in common.
    of_batches: bool = False


@dataclass(frozen=True)
class Overwritten:
    """In an experiment: a field that changed after its sample had been handed over."""

    place: Place
    #: The sample's index. None where it is a whole batch that the next fetch has changed.
    index: Any
    field: str
    returned: Fingerprint
    #: None if the field was gone by then.
    later: Fingerprint | None
    #: The shared part of the sample that the field lies in, and who else holds that.
    part: str
    form: Form
    #: The field itself is a tensor or an array of several elements.
    is_array: bool
    holder: str | None = None


# Events about the data that a dataset keeps, for the check that reading leaves it as it was.


class StoredField(NamedTuple):
    fingerprint: Fingerprint
    #: A digest that ignores the order of the elements.
    content: int


class StoredRecord(NamedTuple):
    #: The object's id, or None for a row of an array, which is no lasting object.
    identity: int | None
    #: Whether an index that is read leads to it.
    is_read: bool
    fields: dict[str, StoredField]


class Store(NamedTuple):
    """A list, tuple, dict or array, with some of its records."""

    identity: int
    length: int
    #: It is long enough to hold a record for each index that is read.
    is_per_sample: bool
    #: Of an array: a digest that ignores the order of the elements.
    content: int | None
    records: dict[str, StoredRecord]


@dataclass(frozen=True)
class Stores:
    """In an experiment: what is kept before the first pass, and after each, by expression."""

    place: Place
    stores: dict[str, Store]
