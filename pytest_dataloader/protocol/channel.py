"""How a run's processes talk: an append-only log of events, and a board of current state.

The trainer and the workers write, each to its own slot of the board, and the monitor reads.

Both are files in the run's folder. So they reach workers under every start method, survive a
crash, and never block a writer. Each trainer of a run has a channel of its own in that one folder.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import pickle
import re
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pytest_dataloader.model.places import Frame, Place
from pytest_dataloader.protocol.faults import Provenance
from pytest_dataloader.protocol.programs import keys_in
from pytest_dataloader.protocol.progress import Phase
from pytest_dataloader.system.descriptors import open_now
from pytest_dataloader.system.files import punch_hole
from pytest_dataloader.system.shared_files import Log, mapped
from pytest_dataloader.system.traffic import file_time

SLOTS = 1024
TRAINER = 0
#: A scan's readers have a channel of their own, in this folder of the run's.
READERS = "readers"
_LENGTH = struct.Struct("<I")
_REQUEST_BYTES = 3900
_PROVENANCE_BYTES = 4096
_FORGOTTEN_AT_ONCE = 2**16
_CREATED_FILES = 16
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.M)


class Slot(ctypes.Structure):
    """What one process is doing. Written before the work, so that a crash leaves it behind."""

    _fields_ = [
        *(
            (name, ctypes.c_int64)
            for name in (
                "pid",
                "phase",
                "ticks",  # goes up with every kind of progress
                "warmed",  # the first sample, with its lazy imports, is behind it
                "dismissed",  # torch ended it on purpose
                "is_fork",  # a worker that shares the trainer's pages
                "loader",
                "epoch",
                "fetch",
                "worker",
                "has_index",
                "index",
                "position",  # of the current sample in the request, or -1
                "steps",  # training steps at which the trainer has waited for the other ranks
                "group_size",  # of the process group that a script's trainer is in
                "answered",  # messages from the trainer that it has dealt with
                "queued",  # results handed to the feeder thread, then pickled, then written
                "pickled",
                "sent",
                "request_size",
                "provenance_size",
                "began_at",  # the `file_time` at which the sample or the phase began
                "created",  # files that it has noted as created
                "created_earlier",  # those of them that came before the sample or the phase
            )
        ),
        ("created_keys", ctypes.c_int64 * _CREATED_FILES),
        ("request_bytes", ctypes.c_char * _REQUEST_BYTES),
        ("provenance_bytes", ctypes.c_char * _PROVENANCE_BYTES),
    ]

    ticks: int
    warmed: int

    def enter(self, phase: Phase) -> None:
        self.began_at, self.created_earlier = file_time(), self.created
        self.phase = phase
        self.ticks += 1

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """For other work in the middle of a read, which then goes on."""
        before = bytes(self)
        try:
            yield
        finally:
            ticks, warmed = self.ticks, self.warmed
            ctypes.memmove(ctypes.addressof(self), before, len(before))
            self.ticks, self.warmed = ticks + 1, warmed

    @property
    def place(self) -> Place:
        return Place(self.loader, self.epoch, self.fetch, self.worker)

    def note_request(self, request: Any, indices: tuple[Any, ...]) -> None:
        data = pickle.dumps((request, indices))
        if len(data) > _REQUEST_BYTES and keys_in(request):
            data = pickle.dumps((None, tuple(map(str, indices))))
        self.request_size = self.has_index = 0
        self.position = -1
        if len(data) <= _REQUEST_BYTES:
            ctypes.memmove(ctypes.addressof(self) + Slot.request_bytes.offset, data, len(data))
            self.request_size = len(data)

    def note_index(self, position: int, index: Any) -> None:
        self.began_at, self.created_earlier = file_time(), self.created
        self.position = position
        self.has_index = type(index) is int and abs(index) < 2**63
        if self.has_index:
            self.index = index
        if position > 0:
            self.warmed = True
        self.ticks += 1

    def note_created(self, key: int) -> None:
        self.created_keys[self.created % _CREATED_FILES] = key
        self.created += 1

    def was_created_in_this_work(self, key: int) -> bool | None:
        """None for a file that is not among the last ones noted."""
        for number in reversed(range(self.created)[-_CREATED_FILES:]):
            if self.created_keys[number % _CREATED_FILES] == key:
                return bool(number >= self.created_earlier)
        return None

    def note_provenance(self, record: str | None, files: Sequence[str]) -> None:
        data = "\0".join([record or "", *files]).encode(errors="surrogatepass")
        self.provenance_size = 0
        if len(data) <= _PROVENANCE_BYTES:
            ctypes.memmove(ctypes.addressof(self) + Slot.provenance_bytes.offset, data, len(data))
            self.provenance_size = len(data)

    def provenance(self) -> Provenance:
        """Of the sample that is being read."""
        start = ctypes.addressof(self) + Slot.provenance_bytes.offset
        data = ctypes.string_at(start, self.provenance_size)
        try:
            record, *files = data.decode(errors="surrogatepass").split("\0")
        except UnicodeDecodeError:  # the process is running, and wrote while we read
            return Provenance()
        return Provenance(record or None, tuple(files))

    def current(self) -> tuple[Any, tuple[Any, ...]]:
        """The request in hand, and the narrowest known set of indices being worked on."""
        request, indices = None, ()
        if self.request_size:
            start = ctypes.addressof(self) + Slot.request_bytes.offset
            try:
                request, indices = pickle.loads(ctypes.string_at(start, self.request_size))
            except Exception:  # the process is running, and wrote while we read
                return None, ()
        if self.phase == Phase.FETCH:
            if self.has_index:
                return request, (self.index,)
            if 0 <= self.position < len(indices):
                return request, (indices[self.position],)
        return request, indices


class _Layout(ctypes.Structure):
    _fields_ = [("used", ctypes.c_int64), ("slots", Slot * SLOTS)]


def _is_file(descriptor: int, file: os.stat_result) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), file)
    except OSError:
        return False


class Channel:
    def __init__(self, folder: str, rank: int = 0, others: Iterable[int] = ()) -> None:
        self.folder, self.rank = folder, rank
        self._others = [Channel(folder, each) for each in others if each != rank]
        self._log = Log(self.own_path("events"))
        self._map = mapped(self.own_path("board"), ctypes.sizeof(_Layout))
        # By address, since a view made by from_buffer would keep the map from closing.
        address = ctypes.addressof(ctypes.c_char.from_buffer(self._map))
        self._board = _Layout.from_address(address)
        self._read_to = self._forgotten = 0

    def path(self, name: str) -> str:
        """Of a file that all ranks share."""
        return os.path.join(self.folder, name)

    def own_path(self, name: str) -> str:
        return self.path(f"{self.rank}-{name}")

    @property
    def others(self) -> list[Channel]:
        """The channels of the other ranks. They have no such list themselves."""
        return self._others

    @property
    def ranks(self) -> int:
        return len(self.group)

    @property
    def group(self) -> list[Channel]:
        return [self, *self.others]

    def descriptors(self) -> list[int]:
        # The map keeps a copy of the board's descriptor, and does not tell its number.
        board = os.stat(self.own_path("board"))
        copies = [each for each in open_now() if _is_file(each, board)]
        of_others = [each for other in self.others for each in other.descriptors()]
        return [self._log.descriptor, *copies, *of_others]

    def close(self) -> None:
        for other in self._others:
            other.close()
        del self._board
        self._map.close()
        self._log.close()

    def slot(self, number: int) -> Slot:
        slot: Slot = self._board.slots[number]
        return slot

    def claim(self, number: int) -> Slot:
        slot = self.slot(number)
        ctypes.memset(ctypes.addressof(slot), 0, ctypes.sizeof(slot))
        self._board.used = max(self._board.used, number + 1)
        return slot

    def claimed(self) -> list[Slot]:
        return [self.slot(number) for number in range(self._board.used)]

    def active(self) -> dict[int, Slot]:
        """The slots of the processes that have started and not finished."""
        slots = {number: self.slot(number) for number in range(self._board.used)}
        return {
            n: s for n, s in slots.items() if s.pid and s.phase != Phase.DONE and not s.dismissed
        }

    def pids(self) -> list[int]:
        """Of the active processes of every rank."""
        return [slot.pid for channel in self.group for slot in channel.active().values()]

    def all_pids(self) -> list[int]:
        return [slot.pid for each in self.group for slot in each.claimed() if slot.pid]

    def dumped_stack(self, number: int) -> tuple[Frame, ...]:
        """What a process wrote when it crashed, or when it was asked."""
        try:
            with open(self.own_path(f"stack-{number}"), errors="replace") as file:
                return parse_dump(file.read())
        except OSError:
            return ()

    def emit(self, event: object) -> None:
        data = pickle.dumps(event)
        self._log.append(_LENGTH.pack(len(data)) + data)

    def forget_received(self) -> None:
        """Gives back the room of the events that have been read."""
        if self._read_to < self._forgotten + _FORGOTTEN_AT_ONCE:
            return
        if punch_hole(self._log.descriptor, self._read_to):
            self._forgotten = self._read_to
        elif os.fstat(self._log.descriptor).st_size == self._read_to:
            # An event that is written between these two lines is lost.
            os.ftruncate(self._log.descriptor, 0)
            self._read_to = self._forgotten = 0

    def receive(self) -> Iterator[object]:
        """The events written since the last call."""
        end = os.fstat(self._log.descriptor).st_size
        while self._read_to + _LENGTH.size <= end:
            (size,) = _LENGTH.unpack(self._log.read(_LENGTH.size, self._read_to))
            start = self._read_to + _LENGTH.size
            if start + size > end:
                return
            self._read_to = start + size
            yield pickle.loads(self._log.read(size, start))


def parse_dump(text: str) -> tuple[Frame, ...]:
    """From faulthandler's output: the stack of the thread that crashed, or else the main one."""
    stacks = re.split(
        r"^(?=(?:Current thread|Thread|Stack) .*most recent call first)", text, flags=re.M
    )
    current = [stack for stack in stacks if stack.startswith("Current thread")]
    has_crashed = "Fatal Python error" in text or "Windows fatal exception" in text
    stack = current[-1] if current and has_crashed else stacks[-1]
    found = _DUMPED_FRAME.findall(stack)
    return tuple(Frame(file, int(line), function) for file, line, function in reversed(found))
