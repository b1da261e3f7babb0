"""Notes where the sample in hand comes from: its record, and the files that reading it opens.

It runs in whichever process loads. Each fact goes to the process's slot at once, so that a crash
or a hang leaves it behind. Python tells of each file that it opens through an audit hook. Native
code opens files unheard, so after an error the paths in the failing frames are added.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import pathlib
import sys
import traceback
from typing import Any

from pytest_dataloader.model.origins import origin_of
from pytest_dataloader.model.platforms import CAN_FORK
from pytest_dataloader.objects import records
from pytest_dataloader.objects.graph import is_a
from pytest_dataloader.protocol.channel import Slot
from pytest_dataloader.protocol.faults import Provenance

#: A video may be read from thousands of frames. The last ones are kept, since one of them failed.
_MOST_FILES = 8
#: An import in the middle of a read opens these.
_CODE = (".py", ".pyc")
_NOT_DATA = ("/proc/", "/sys/", "/etc/")
#: A longer string is a text, and no path.
_LONGEST_PATH = 1024

_listening: Trail | None = None


def _hear(event: str, args: tuple[Any, ...]) -> None:
    if event == "open" and _listening and not args[2] & os.O_WRONLY:
        # Near the recursion limit this fails, and the error must be left to the user's own code.
        with contextlib.suppress(RecursionError, ctypes.ArgumentError):
            _listening.add(args[0])


@functools.cache
def _install() -> None:
    sys.addaudithook(_hear)
    if CAN_FORK:
        # A process that a dataset forks would write to its parent's slot.
        os.register_at_fork(after_in_child=stop)


def stop() -> None:
    """What is opened from now on belongs to no sample."""
    global _listening
    _listening = None


def _as_path(value: Any) -> str | None:
    if type(value) in (str, bytes) and len(value) > _LONGEST_PATH:
        return None
    if type(value) in (str, bytes) or is_a(value, pathlib.PurePath):
        return os.fsdecode(value)
    return None


class Trail:
    def __init__(self, slot: Slot, dataset: Any, own_folder: str) -> None:
        _install()
        self._slot = slot
        self._view = dataset if records.is_view(dataset) else None
        self._skipped = (*_NOT_DATA, own_folder)
        self._record: str | None = None
        self._files: list[str] = []
        #: The files were opened for an earlier item of a stream.
        self._are_inherited = False
        slot.note_provenance(None, [])

    def begin(self, index: Any) -> None:
        """Is called before the sample at this index is read. None stands for a whole batch."""
        global _listening
        _listening = self
        if self._view is not None:
            self._record = records.record_of(self._view, index)
        elif not self._files:
            return
        self._files = []
        self._slot.note_provenance(self._record, self._files)

    def begin_item(self) -> None:
        """A stream reads many items from one file, so that file stands until another is opened."""
        global _listening
        _listening = self
        self._are_inherited = True

    def add(self, file: Any) -> None:
        path = _as_path(file)
        if not path or not self._may_be_data(path):
            return
        if self._are_inherited:
            self._files, self._are_inherited = [], False
        if path not in self._files:
            self._files = [*self._files[1 - _MOST_FILES :], path]
            self._slot.note_provenance(self._record, self._files)

    def _may_be_data(self, path: str) -> bool:
        is_code = path.endswith(_CODE) or "__pycache__" in path
        return not (is_code or path.startswith(self._skipped)) and origin_of(path) == "user"

    def add_named_by(self, error: BaseException) -> None:
        """Adds the files that the error's frames name, if Python itself opened none."""
        if self._files:
            return
        if isinstance(error, OSError):
            self.add(error.filename)
        for frame, _ in traceback.walk_tb(error.__traceback__):
            is_function = frame.f_locals is not frame.f_globals
            if is_function and origin_of(frame.f_code.co_filename) != "plugin":
                for path in filter(None, map(_as_path, list(frame.f_locals.values()))):
                    if os.path.isfile(path):
                        self.add(path)

    def provenance(self) -> Provenance:
        return Provenance(self._record, tuple(self._files))
