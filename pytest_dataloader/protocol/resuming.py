"""Events of the runs that stop and resume a loader."""

from __future__ import annotations

from dataclasses import dataclass

from pytest_dataloader.model.places import ErrorInfo
from pytest_dataloader.protocol.faults import Culprit
from pytest_dataloader.protocol.programs import Stop
from pytest_dataloader.protocol.samples import Fingerprints


@dataclass(frozen=True)
class Delivered:
    """One batch as the loop got it. A loader that resumes may read others and drop them."""

    epoch: int
    batch: Fingerprints
    #: Empty if the batch cannot be taken apart.
    rows: tuple[Fingerprints, ...] = ()


@dataclass(frozen=True)
class Saved:
    """The loader's pickled state at a stop, or why there is none."""

    stop: Stop
    state: bytes = b""
    error: ErrorInfo | None = None
    #: What could not be pickled. It is empty if `state_dict()` itself raised.
    culprits: tuple[Culprit, ...] = ()
