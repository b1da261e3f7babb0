"""Kills a run's processes without leaving a half-written file for a later read to trust.

A file that a killed process created in the read that it was at, and had not closed, is renamed
aside. Every file that was open for writing is named to the controller. The reaper does this at the
end of a run, a scan's pool for a stuck reader, and a trainer for a worker that torch terminates.

A file's birth time tells whether it is of that read. Some file systems keep none, and the others
cannot order two events that are milliseconds apart. So the process also notes in its slot the last
files that it has created from Python, and those notes decide first.
"""

from __future__ import annotations

import contextlib
import itertools
import multiprocessing.process
import os
import re
import signal
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import psutil

from pytest_dataloader.compat import patches
from pytest_dataloader.model import changes
from pytest_dataloader.protocol.channel import READERS, Channel, Slot
from pytest_dataloader.protocol.faults import OpenAtKill
from pytest_dataloader.protocol.plan import Plan
from pytest_dataloader.protocol.programs import Untapped
from pytest_dataloader.protocol.progress import Phase
from pytest_dataloader.system import processes
from pytest_dataloader.system.traffic import OpenFile, file_time, files_of

#: Databases, their journals and locks. Moving one loses committed rows, or lets two owners in.
_DATABASE_OR_LOCK = re.compile(
    r"(^|[._-])(lock|lck|pid|wal|shm|journal|db3?|sqlite3?|duckdb|l?mdb)$|^\.?lock[._-]", re.I
)
#: A file that has one of these beside it belongs to a database: SQLite, lmdb, dbm or LevelDB.
_COMPANIONS = ("{path}-wal", "{path}-journal", "{path}-lock", "{stem}.dir", "{folder}/CURRENT")
_SQLITE_HEADER = b"SQLite format 3\0"
#: A process in a system call may be slow to stop, and a mount may not answer at all.
_STOPPING_SECONDS, _RENAMING_SECONDS = 0.5, 5.0
#: Leaves room for the suffix within a file system's limit on a name.
_LONGEST_NAME = 230
#: `mkdtemp` ends a folder's name with this many, after the controller's own prefix.
_RANDOM_LETTERS = 8


def note_creation(slot: Slot, path: str) -> None:
    """For the audit hook, before Python opens a file with O_CREAT."""
    with contextlib.suppress(OSError, ValueError):
        if not os.path.exists(path):
            slot.note_created(_key(path))


def note_earlier_files(slot: Slot) -> None:
    """Before the first read: what `worker_init_fn` has just created must not seem to be of it."""
    now = file_time()
    for file in files_of(os.getpid()):
        if file.writes and not file.is_deleted and (file.born_at or 0) >= now:
            with contextlib.suppress(OSError):
                slot.note_created(_key(file.path))


def _key(path: str) -> int:
    """The same however the folder is spelt."""
    folder, name = os.path.split(path)
    return zlib.crc32(os.fsencode(name)) << 31 | os.stat(folder or ".").st_ino % 2**31


@dataclass(frozen=True)
class _Written:
    file: OpenFile
    #: Of the process that has it open, or of the nearest ancestor that has one.
    slot: Slot | None


@changes.tap(
    "A worker that torch terminates while it has a file open for writing is killed with its "
    "children, so that a half-written file can be renamed. The referee does this too.",
    test="test_a_worker_that_torch_terminates_leaves_no_half_file",
    blind_spot="In training the half file would stay. A caveat names it.",
)
class Killer:
    def __init__(self, channel: Channel, plan: Plan, reaper: int) -> None:
        self._channel, self._plan, self._reaper = channel, plan, reaper
        self._is_untapped = isinstance(plan.program, Untapped)
        self._began_at = file_time()

    def end_run(self) -> None:
        """For the reaper. A run that ended well has no process at work, and costs nothing here."""
        channels = self._channel.group
        if os.path.isdir(readers := self._channel.path(READERS)):
            channels.append(Channel(readers))
        slots = [slot for channel in channels for slot in channel.active().values()]
        if self._is_untapped or any(slot.phase != Phase.IDLE for slot in slots):
            # Warm workers are the template's children, so only their slots lead to them.
            children = [child.pid for child in psutil.Process().children()]
            self.kill([*children, *(slot.pid for slot in slots)], slots)

    def guard_termination(self) -> None:
        """For a trainer. torch terminates a worker that has not left 5 s after it was told to."""
        trainer = os.getpid()

        def terminate(real: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
            process = args[0] if args else kwargs["self"]
            if os.getpid() == trainer and process.pid and process.is_alive():
                slots = [slot for slot in self._channel.claimed() if slot.pid == process.pid]
                if (slots or self._is_untapped) and any(self._written(_family(process.pid), [])):
                    self.kill([process.pid], slots)
            real(*args, **kwargs)

        patches.wrap(multiprocessing.process.BaseProcess, "terminate", terminate)

    def kill(self, pids: Iterable[int], slots: list[Slot], spared: Iterable[int] = ()) -> None:
        """Kills these processes and their descendants. A file that `spared` write is not moved."""
        if sys.platform != "linux":
            return
        victims = _stop(pids)
        try:
            written = list(self._written(victims, slots))
        finally:
            for victim in victims:
                with contextlib.suppress(psutil.Error):
                    victim.kill()
        if not written:
            return
        shared = {file.identity for pid in spared for file in files_of(pid) if file.writes}
        moved: dict[str, str] = {}
        mover = threading.Thread(target=self._move, args=(written, shared, moved), daemon=True)
        mover.start()
        mover.join(_RENAMING_SECONDS)
        for path in dict.fromkeys(each.file.path for each in written):
            said = f"{path} was open for writing when its process was killed, and is left as it was"
            if aside := moved.get(path):
                said = f"{path} was unfinished when its process was killed, and is now {aside}"
            self._channel.emit(OpenAtKill(said))

    def _written(self, victims: list[psutil.Process], slots: list[Slot]) -> Iterator[_Written]:
        # The reaper has what the controller had open. Those files outlive the run.
        inherited = {(file.descriptor, file.identity) for file in files_of(self._reaper)}
        # A checked script's scratch layer lies in another folder of the same controller.
        own_folders = os.path.realpath(self._channel.folder)[:-_RANDOM_LETTERS]
        own_files = [os.path.realpath(path) for path in self._plan.program.own_files]
        for victim in victims:
            for file in files_of(victim.pid):
                is_ours = file.path in own_files or file.path.startswith(own_folders)
                is_inherited = (file.descriptor, file.identity) in inherited
                if file.writes and not (is_ours or is_inherited) and _is_reachable(file):
                    yield _Written(file, _slot_of(victim, slots))

    def _move(
        self, written: list[_Written], shared: set[tuple[int, int]], moved: dict[str, str]
    ) -> None:
        kept = shared | {each.file.identity for each in written if _must_stay(each.file)}
        for each in written:
            file = each.file
            # A file that cannot be moved is still named.
            with contextlib.suppress(OSError):
                if file.identity not in kept and file.path not in moved and self._is_new(each):
                    # Last, since closing a file drops the locks that this process holds on it.
                    if not _is_sqlite(file.path):
                        moved[file.path] = _rename_aside(file)

    def _is_new(self, written: _Written) -> bool:
        born_at, slot = written.file.born_at or 0, written.slot
        if self._is_untapped:
            # The referee's reads are not followed. What a dataset keeps open from one read to the
            # next is older than this, since the cell's own run came first.
            return born_at >= self._began_at
        if not slot or slot.phase in (Phase.IDLE, Phase.DONE):
            return False
        noted = slot.was_created_in_this_work(_key(written.file.path))
        return 0 < slot.began_at <= born_at if noted is None else noted


def _is_reachable(file: OpenFile) -> bool:
    """False for a file that was deleted, or that only a script's overlay has at its path."""
    try:
        found = os.stat(file.path)
    except OSError:
        return False
    return (found.st_dev, found.st_ino) == file.identity


def _family(pid: int) -> list[psutil.Process]:
    try:
        process = psutil.Process(pid)
        return [process, *process.children(recursive=True)]
    except psutil.Error:
        return []


def _stop(pids: Iterable[int]) -> list[psutil.Process]:
    """Stops processes and their descendants, so that none opens or closes a file unseen."""
    assert sys.platform == "linux"
    stopped: dict[int, psutil.Process] = {}
    deadline = time.monotonic() + _STOPPING_SECONDS
    found = list(_processes(set(pids)))
    while found:
        for process in found:
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal.SIGSTOP)
            stopped[process.pid] = process
        while any(map(_is_running, found)) and time.monotonic() < deadline:
            time.sleep(0.001)
        others = _processes(set(psutil.pids()) - stopped.keys())
        found = [each for each in others if _parent_of(each) in stopped]
    return list(stopped.values())


def _processes(pids: Iterable[int]) -> Iterator[psutil.Process]:
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            yield psutil.Process(pid)


def _parent_of(process: psutil.Process) -> int | None:
    try:
        return int(process.ppid())
    except psutil.Error:
        return None


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


def _slot_of(process: psutil.Process, slots: list[Slot]) -> Slot | None:
    by_pid = {slot.pid: slot for slot in slots}
    with contextlib.suppress(psutil.Error):
        for each in (process, *process.parents()):
            if each.pid in by_pid:
                return by_pid[each.pid]
    # An orphan, such as the ffmpeg of a worker that crashed.
    crashed = [slot for slot in slots if not processes.is_alive(slot.pid)]
    return max(crashed, key=lambda slot: slot.began_at, default=None)


def _must_stay(file: OpenFile) -> bool:
    if file.appends or file.is_log or _DATABASE_OR_LOCK.search(os.path.basename(file.path)):
        return True
    # Databases lock ranges of bytes. HDF5 and careful writers flock() the very file that they fill.
    if file.locks and (set(file.locks) != {"FLOCK"} or not file.size):
        return True
    parts = {"path": file.path, "stem": os.path.splitext(file.path)[0]}
    companions = (each.format(folder=os.path.dirname(file.path), **parts) for each in _COMPANIONS)
    return any(map(os.path.exists, companions))


def _is_sqlite(path: str) -> bool:
    with open(path, "rb") as file:
        return file.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER


def _rename_aside(file: OpenFile) -> str:
    if os.stat(file.path).st_ino != file.identity[1]:
        raise FileNotFoundError(file.path)
    folder, name = os.path.split(file.path)
    stem = os.path.join(folder, os.fsdecode(os.fsencode(name)[:_LONGEST_NAME]))
    numbered = (f"{stem}.{number}.unfinished" for number in itertools.count(2))
    names = itertools.chain([f"{stem}.unfinished"], numbered)
    aside = next(each for each in names if not os.path.lexists(each))
    os.rename(file.path, aside)
    return aside
