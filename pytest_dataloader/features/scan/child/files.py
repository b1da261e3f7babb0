"""Learns which files a scan's source was built from, and which files good samples need.

Users delete the files of bad samples. But a bad sample may have been the first to read a file that
the dataset then cached, and a native library opens files unheard. So where the journal leaves a
doubt, new readers read good samples again, with no bad one before them, and the files are watched.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator

import psutil

from pytest_dataloader.compat import opened_files
from pytest_dataloader.features.scan.child.pool import Blocks
from pytest_dataloader.features.scan.journal import Coverage, Entry, JournalBlock
from pytest_dataloader.features.scan.tally import FileSet, Found, extension_of
from pytest_dataloader.model import changes
from pytest_dataloader.model.origins import origin_of
from pytest_dataloader.system.file_events import FileEvents

#: A file's time comes from a coarser clock than `time.time()`, and may lie this far behind it.
_CLOCK_SLACK = 0.02
#: These change while the data does not.
_BOOKKEEPING = re.compile(r"(?<![a-z])(lock|log)(?![a-z])|-(shm|wal|journal)$")
#: An entry names this many files at most, so one that has as many may have lost some.
_FULL = 8
#: Of the good samples that show no sign of a cache, this many are read again, evenly spread, and
#: those that are this near to a bad one.
_SPREAD, _NEAR = 5000, 2

Entries = Callable[[], Iterator[tuple[int, Entry]]]


@changes.tap(
    "The files that a scan's source is built from tell its data from other data.",
    test="test_the_journal_of_other_data_is_refused_and_kept",
)
class Inputs:
    """The files that are read while the source is imported and built."""

    def __init__(self) -> None:
        self.began = time.time() - _CLOCK_SLACK
        self.read: dict[str, None] = {}
        self._open_before = {file.path for file in psutil.Process().open_files()}
        opened_files.listen(Inputs, self._note_open)

    def _note_open(self, path: str, flags: int) -> None:
        # The working folder may be gone.
        with contextlib.suppress(OSError):
            path = os.path.abspath(path)
            if not flags & os.O_WRONLY and opened_files.may_be_data(path):
                self.read[path] = None

    def end(self) -> set[str]:
        """Returns the files that stay open, which is all that a native library shows of its own."""
        opened_files.stop(Inputs)
        self.read = dict.fromkeys(filter(os.path.isfile, self.read))
        return {
            file.path
            for file in psutil.Process().open_files()
            if getattr(file, "mode", "r") == "r" or file.path not in self._open_before
        }


@functools.cache
def inputs() -> Inputs:
    """The first call comes before the source is imported."""
    return Inputs()


def state_of(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def may_hold_samples(path: str, built_since: float) -> bool:
    """Whether its content should be the same in every scan of this data."""
    is_data = origin_of(path) == "user" and not _BOOKKEEPING.search(os.path.basename(path))
    return is_data and os.path.isfile(path) and os.stat(path).st_mtime < built_since


def _name_pattern(file: str) -> str:
    return re.sub(r"\d+", "", os.path.basename(file))


def to_read_again(bad: list[Found], files: FileSet, entries: Entries, length: int) -> list[int]:
    """The positions of the good samples that may have used one of the files with no sign of it."""
    is_bad = {each.position for each in bad}

    def good() -> Iterator[tuple[int, list[str]]]:
        return ((place, entry.files or []) for place, entry in entries() if place not in is_bad)

    heard = {extension_of(file) for _, opened in good() for file in opened}
    # Where Python is heard to open such files, a sample that opens fewer has used a cache.
    counts = [
        len(each.sample.files)
        for each in bad
        if any(file in files and extension_of(file) in heard for file in each.sample.files)
    ]
    most = max(counts, default=0)
    patterns = set(map(_name_pattern, files))
    near = {position + step for position in is_bad for step in range(-_NEAR, _NEAR + 1)}
    # The stride is odd, so that it does not fall on one member of each group of samples.
    stride = (length // _SPREAD) | 1
    chosen = []
    for position, opened in good():
        is_sampled = position in near or not position % stride
        if len(opened) < most or (
            is_sampled and (len(opened) >= _FULL or patterns - set(map(_name_pattern, opened)))
        ):
            chosen.append(position)
    return sorted(chosen, key=lambda position: (position not in near, position))


class SecondReading(Blocks):
    """Hands out the samples to read again, until each file has been seen to be needed."""

    def __init__(self, positions: Iterable[int], files: FileSet) -> None:
        """The files that are needed are taken out of `files`."""
        super().__init__(range(0), None, Coverage(), 1)
        self._files = files
        self._positions = collections.deque(positions)
        self._events = FileEvents({os.path.dirname(os.path.realpath(file)) for file in files})

    def take(self) -> range | None:
        if not self._files:
            return None
        if (again := super().take()) or not self._positions:
            return again
        start = self._positions.popleft()
        stop = start + 1
        while self._positions and self._positions[0] == stop < start + _FULL * _FULL:
            stop = self._positions.popleft() + 1
        return range(start, stop)

    def note(self, block: JournalBlock) -> None:
        self._events.read()
        heard = (file for entry in block.entries for file in entry.files or ())
        self._files.discard([*self._events.opened, *heard])
        self._events.opened.clear()

    def close(self) -> None:
        self._events.close()
