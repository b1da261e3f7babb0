"""Notes where the sample in hand comes from: its record, and the files that reading it opens.

It runs in whichever process loads. Each fact goes to the process's slot at once, so that a crash
or a hang leaves it behind. Python tells of each file that it opens through an audit hook. Native
code opens files unheard, so after an error the files that it points to are added.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from pytest_dataloader.child.taps import unfinished
from pytest_dataloader.compat import opened_files
from pytest_dataloader.model import changes
from pytest_dataloader.model.places import Frame
from pytest_dataloader.model.platforms import CAN_FORK
from pytest_dataloader.objects import named_files, records
from pytest_dataloader.objects.graph import is_a
from pytest_dataloader.objects.loaders.foreign import Batches
from pytest_dataloader.protocol.channel import Slot
from pytest_dataloader.protocol.faults import Provenance

#: A video may be read from thousands of frames. The last ones are kept, since one of them failed.
_MOST_FILES = 8
_NOT_DATA = ("/proc/", "/sys/", "/etc/")


class Opened(NamedTuple):
    """What Python had been heard to open, at some moment of a read."""

    #: For the sample in hand.
    files: list[str]
    #: In a stream, the last that was opened for it or for an earlier item.
    latest: str | None
    #: The line that was drawing from the generator which opened it.
    drawn_at: Frame | None


@functools.cache
def _install() -> None:
    if CAN_FORK:
        # A process that a dataset forks would write to its parent's slot.
        os.register_at_fork(after_in_child=stop)


def stop() -> None:
    """What is opened from now on belongs to no sample."""
    opened_files.stop(ProvenanceTap)


@changes.tap(
    "An audit hook hears which files a read opens, so that a finding can name them.",
    test="test_a_finding_names_the_record_and_the_file",
    blind_spot="A file that native code opens is named only after an error whose frames hold its "
    "path.",
)
class ProvenanceTap:
    def __init__(self, slot: Slot, dataset: Any, own_folder: str) -> None:
        _install()
        self._slot = slot
        self._view = dataset if records.is_view(dataset) else None
        #: A loader that is not torch's reads ahead, in any thread, so its files are any sample's.
        self._reads_ahead = is_a(dataset, Batches)
        self._skipped = (*_NOT_DATA, own_folder)
        self._record: str | None = None
        self._files: list[str] = []
        #: The files were opened for an earlier item of a stream.
        self._are_inherited = self._is_stream = False
        self._drawn_at: Frame | None = None
        slot.note_provenance(None, [])
        unfinished.note_earlier_files(slot)

    def begin(self, index: Any) -> None:
        """Is called before the sample at this index is read. None stands for a whole batch."""
        opened_files.listen(ProvenanceTap, self.note_open)
        if self._view is not None:
            self._record = records.record_of(self._view, index)
        elif not self._files:
            return
        self._files = []
        self._slot.note_provenance(self._record, self._files)

    def begin_item(self) -> None:
        """A stream reads many items from one file, so that file stands until another is opened.

        It stands only for an item that is read whole. A crash or a hang may be about the next file.
        """
        opened_files.listen(ProvenanceTap, self.note_open)
        if self._files and not self._are_inherited:
            self._slot.note_provenance(None, [])
        self._are_inherited = self._is_stream = True

    def note_open(self, path: str, flags: int) -> None:
        if flags & os.O_CREAT:
            unfinished.note_creation(self._slot, path)
        if flags & os.O_WRONLY or self._reads_ahead or not self._may_be_data(path):
            return
        if self._is_stream:
            self._drawn_at = named_files.consumer_of_generator()
        if self._are_inherited:
            self._files, self._are_inherited = [], False
        if path not in self._files:
            self._files = [*self._files[1 - _MOST_FILES :], path]
            self._slot.note_provenance(self._record, self._files)

    def _may_be_data(self, path: str) -> bool:
        return not path.startswith(self._skipped) and opened_files.may_be_data(path)

    def opened(self) -> Opened:
        latest = self._files[-1] if self._is_stream and self._files else None
        return Opened([] if self._are_inherited else self._files, latest, self._drawn_at)

    def provenance_of(
        self,
        error: BaseException,
        opened: Opened | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> Provenance:
        """A read that caught the error has gone on, so it gives its files and variables of then."""
        files, latest, drawn_at = opened or self.opened()
        named = named_files.named_by(error, variables, [*files, *filter(None, [latest])])
        said, read, held, shared = (list(filter(self._may_be_data, each)) for each in named)
        if not self._is_stream:
            chosen = [*files, *said, *read] or held
        else:
            # A stream may pass through several sound files on its way to one item.
            is_fed = drawn_at and named_files.is_in_loop(error, drawn_at)
            is_in_use = latest and (is_fed or len(files) == 1 or latest in shared)
            chosen = said or read or held or ([latest] if latest and is_in_use else [])
        by_real_path = {os.path.abspath(file): file for file in reversed(chosen)}
        distinct = [file for file in dict.fromkeys(chosen) if file in by_real_path.values()]
        return Provenance(self._record, tuple(distinct[-_MOST_FILES:]))

    def provenance(self) -> Provenance:
        return Provenance(self._record, tuple(self._files))
