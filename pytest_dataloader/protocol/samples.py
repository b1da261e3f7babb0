"""Events for the checks that compare runs: samples, generators and attributes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pytest_dataloader.model.places import Place


class Fingerprint(NamedTuple):
    """The fingerprint of one field of a sample."""

    digest: int
    kind: str  # "number", "text", "array" or "opaque"
    shown: str
    #: The mean of its numbers. A noisy copy of a sample stays near it; another sample does not.
    level: float | None = None


Fingerprints = dict[str, Fingerprint]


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
    #: The stream has no more, and all of it was recorded.
    ended: bool = False
    #: What `sample_id` calls them. It is sent only with `batch`.
    ids: tuple[str, ...] = ()


@dataclass(frozen=True)
class SampleIds:
    """What the user's `sample_id` calls the samples of one fetch, in the first epoch."""

    place: Place
    ids: tuple[str, ...]
    #: In a map-style dataset: the index of each.
    indices: tuple[Any, ...] = ()
    #: The stream has no more, and all of its ids were sent.
    ended: bool = False


class GeneratorHome(NamedTuple):
    """What a fix must know to seed a generator."""

    #: The path of the object to seed: the generator, or the library's pipeline that holds it.
    owner: str
    kind: str  # a name that `checks.fixes.seeding` knows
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


@dataclass(frozen=True)
class SharedOffsets:
    """Files that the trainer holds open, and whose position the workers moved."""

    paths: tuple[str, ...]
