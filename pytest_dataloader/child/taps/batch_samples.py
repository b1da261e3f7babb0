"""Follows the samples of the batch in hand for the fetch tap: their files, ids and checks.

A collate error is blamed on one sample only when the batch is whole, so what is known of each
sample is kept until the next batch begins.
"""

from __future__ import annotations

from typing import Any

from pytest_dataloader.child.taps import provenance
from pytest_dataloader.child.taps.reporter import Reporter
from pytest_dataloader.model.errors import UsageError
from pytest_dataloader.protocol.faults import Provenance
from pytest_dataloader.protocol.progress import Phase, Refused
from pytest_dataloader.protocol.usage import Batch


class BatchSamples:
    def __init__(self, reporter: Reporter, dataset: Any) -> None:
        self._reporter, self._slot = reporter, reporter.slot
        self._hooks = reporter.setup.hooks
        self.origin = provenance.ProvenanceTap(self._slot, dataset, reporter.setup.folder)
        self._read: list[Provenance] = []
        self._ids: list[str] = []
        self._is_reading = False
        #: The position of the sample that the user's hooks are being run on.
        self._in_hooks: int | None = None

    @property
    def is_in_hooks(self) -> bool:
        return self._in_hooks is not None

    @property
    def ids(self) -> list[str]:
        return self._ids

    def begin_batch(self) -> None:
        self._read, self._ids, self._in_hooks, self._is_reading = [], [], None, False

    def begin_sample(self, position: int, index: Any) -> None:
        self.end_sample()
        self._slot.note_index(position, index)
        self.origin.begin(index)
        self._is_reading = True

    def begin_item(self, position: int) -> None:
        self._slot.note_index(position, position)
        self.origin.begin_item()
        self._is_reading = True

    def end_sample(self) -> None:
        if self._is_reading:
            self._read.append(self.origin.provenance())
            self._is_reading = False

    def add_item(self, sample: Any) -> None:
        self.end_sample()
        if self._hooks:
            self._run_hooks(len(self._read) - 1, sample)

    def add_indexed(self, samples: list[Any], batch: Batch) -> None:
        """`samples` is empty if `__getitems__` returned the batch in one piece."""
        self.end_sample()
        if not self._hooks:
            return
        if not samples:
            self._reporter.caveat(
                "sample_id and each_sample were not run, since __getitems__ gives no list of "
                "samples"
            )
        self._slot.enter(Phase.FETCH)
        for position, sample in enumerate(samples):
            self._slot.note_index(position, batch.indices[position])
            known = self.provenance_at(position)
            self._slot.note_provenance(known.record, known.files)
            self._run_hooks(position, sample)
        self._slot.enter(Phase.COLLATE)

    def _run_hooks(self, position: int, sample: Any) -> None:
        provenance.stop()
        self._in_hooks = position
        try:
            if (name := self._hooks.id_of(sample)) is not None:
                self._ids.append(name)
        except UsageError as error:
            self._reporter.emit(Refused(str(error)))
            raise
        self._hooks.check(sample)
        self._in_hooks = None

    def provenance_at(self, position: int) -> Provenance:
        known = self._read[position] if position < len(self._read) else Provenance()
        return known._replace(id=self._ids[position]) if position < len(self._ids) else known

    def provenance_of(self, error: BaseException) -> Provenance:
        """Of the sample whose reading, or whose check, raised this error."""
        if self._in_hooks is not None:
            return self.provenance_at(self._in_hooks)
        return self.origin.provenance_of(error)
