"""Events about memory that samples share. The taps send them, and `checks.aliases` reads them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from pytest_dataloader.model.places import Place
from pytest_dataloader.protocol.samples import Fingerprint

Form = Literal["tensor", "array", "object"]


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
