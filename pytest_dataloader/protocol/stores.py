"""Events about the data that a dataset keeps, for the check that reading leaves it as it was."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from pytest_dataloader.model.places import Place
from pytest_dataloader.protocol.samples import Fingerprint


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
