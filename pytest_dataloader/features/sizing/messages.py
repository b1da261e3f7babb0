"""What a sizing asks of a trainer, besides the usual loop."""

from __future__ import annotations

from dataclasses import dataclass

from pytest_dataloader.protocol.programs import Program


@dataclass(frozen=True)
class MeasureSpeed(Program):
    """The same loop, never waiting for the prefetch to fill, so that its own speed shows."""

    runs_as_built = True
    fills_prefetch = False
