"""Meters torch's shared-memory allocations, and redirects them under the emulated backend.

torch calls these hooks in the trainer and in each worker, also from a queue's feeder thread. On a
real mount an allocation that does not fit is reported, and then left to fail as in training.
"""

from __future__ import annotations

import contextlib
import errno
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch

from pytest_dataloader.compat import torch_internals
from pytest_dataloader.model import changes
from pytest_dataloader.model.units import KIB, show_size, whole_pages
from pytest_dataloader.protocol.channel import Channel
from pytest_dataloader.protocol.plan import Plan
from pytest_dataloader.protocol.progress import Caveat
from pytest_dataloader.protocol.usage import ShmUse
from pytest_dataloader.system import shared_files, shm
from pytest_dataloader.system.shm import emulated

#: Reading the emulated meter takes a millisecond, so small allocations are read together.
_UNREAD = 64 * KIB
NO_SPACE = f"{os.strerror(errno.ENOSPC)} ({errno.ENOSPC})"


class _Segment(NamedTuple):
    """An emulated segment, kept for as long as the storage that it stands for lives."""

    owner: Any
    copy: Any
    path: str | None


@changes.condition(
    "Where mounting is forbidden, the emulated backend limits torch's segments. On a real mount "
    "it only meters them.",
    test="test_the_limit_falls_at_the_peak",
    blind_spot="An emulated overflow has the basis `predicted`.",
)
class Sharing:
    def __init__(self, channel: Channel, plan: Plan, on_full: Callable[[int, int], None]) -> None:
        self._channel, self._on_full = channel, on_full
        self._limit = plan.shm_limit if plan.backend != "estimated" else None
        self._paced = plan.paced
        self._emulated = plan.backend == "emulated"
        self.meter = shm.meter_for(plan.backend, channel.folder, channel.pids)
        is_exact = self._limit and self._paced
        self._turn = threading.RLock()
        self._lock = os.open(channel.path("lock"), os.O_CREAT) if is_exact else None
        self._unread = self._highest = 0
        self.overflowed = False
        self._segments: dict[int, _Segment] = {}
        #: `batch` is the record of the batch that this thread is making or sending.
        self.thread = threading.local()

    def descriptors(self) -> list[int]:
        return [] if self._lock is None else [self._lock]

    def close(self) -> None:
        for descriptor in self.descriptors():
            os.close(descriptor)

    @contextlib.contextmanager
    def _allocating(self, size: int) -> Iterator[None]:
        """One allocation at a time, so that which one overflows does not depend on timing."""
        pages = whole_pages(size)
        with self._turn, contextlib.ExitStack() as stack:
            if self._lock is not None:
                shared_files.lock(self._lock, wait=True)
                stack.callback(shared_files.unlock, self._lock)
            self.sweep()
            self._unread += pages
            is_read = not self._emulated or self._unread >= _UNREAD
            if (self._paced or self._limit) and is_read:
                self._unread = 0
                self._check_room(pages)
            if batch := getattr(self.thread, "batch", None):
                batch.shared += pages
            yield

    def _check_room(self, pages: int) -> None:
        if (used := self.meter.used()) is None:
            return
        if self._limit and used + pages > self._limit:
            self.overflowed = True
            self._on_full(pages, used)
            # On a real mount the allocation goes ahead, and fails as it would in training.
            if self._emulated:
                raise RuntimeError(f"unable to allocate shared memory(shm): {NO_SPACE}")
        elif used + pages > self._highest:
            self._highest = used + pages
            self._channel.emit(ShmUse(time.time(), used + pages))

    def allocate(self, named: bool, real: Callable[[int], Any], size: int) -> Any:
        with self._allocating(size):
            if self._emulated and size:
                storage, path = self._new_segment(named, size)
                if path:
                    self._remember(storage, None, path)
                return storage
            storage = real(size)
            if self._limit and self._paced and size:
                # Before torch 2.10 a page is taken only when it is first written.
                storage.fill_(0)
            return storage

    def share(self, named: bool, real: Callable[..., Any], storage: Any) -> Any:
        if segment := self._segment_of(storage):
            return None if segment.path else real(segment.copy)
        size = storage.nbytes()
        if storage.is_shared() or not size:
            return real(storage)
        with self._allocating(size):
            if not self._emulated or self._moves_in_place(size):
                return real(storage)
            copy, path = self._new_segment(named, size)
            copy.copy_(storage)
            self._remember(storage, copy, path)
            return None if path else real(copy)

    def _moves_in_place(self, size: int) -> bool:
        """Only torch can move a storage in place, and only to the real /dev/shm.

        A batch needs no more than a copy. A dataset's tensor may be written to later.
        """
        if getattr(self.thread, "sending", False):
            return False
        if emulated.host_has_room(size):
            return True
        caveat = (
            f"a tensor of {show_size(size)} did not fit the host's /dev/shm, so it was copied: "
            "later writes to it did not reach other processes"
        )
        self._channel.emit(Caveat(caveat))
        return False

    def _new_segment(self, named: bool, size: int) -> tuple[Any, str | None]:
        if named:
            path = emulated.new_file(self._channel.folder, size)
            return torch.UntypedStorage.from_file(path, True, size), path
        descriptor = emulated.new_descriptor(size)
        try:
            return torch_internals.storage_on(descriptor, size), None
        finally:
            os.close(descriptor)

    def _remember(self, owner: Any, copy: Any, path: str | None) -> None:
        segment = _Segment(torch_internals.weak_storage(owner), copy, path)
        self._segments[torch_internals.storage_key(owner)] = segment

    def _segment_of(self, storage: Any) -> _Segment | None:
        segment = (
            self._segments.get(torch_internals.storage_key(storage)) if self._segments else None
        )
        return segment if segment and not segment.owner.expired() else None

    def sweep(self) -> None:
        """Frees the segments whose storages are gone."""
        if self._segments:
            with self._turn:
                for key, segment in list(self._segments.items()):
                    if segment.owner.expired():
                        del self._segments[key]
                        if segment.path:
                            os.unlink(segment.path)

    def reduce_storage(self, storage: Any) -> Any:
        """Sends a named segment as a link of its own, which the receiver removes."""
        named = torch.multiprocessing.get_sharing_strategy() == "file_system"
        if named and storage.device.type == "cpu" and storage.nbytes():
            emulated.segments_in(self._channel.folder)
            storage.share_memory_()
            if (segment := self._segment_of(storage)) and segment.path:
                link = f"{segment.path}-{uuid.uuid4().hex}"
                os.link(segment.path, link)
                return _open_link, (link, storage.nbytes())
        return torch_internals.reduce_storage(storage)


def _open_link(path: str, size: int) -> Any:
    storage = torch.UntypedStorage.from_file(path, True, size)
    os.unlink(path)
    return storage


@changes.tap(
    "torch's calls for shared memory are metered.",
    test="test_the_peak_is_a_slow_steps_with_no_limit_too",
)
def install(plan: Plan, current: Callable[[], Sharing]) -> None:
    if plan.backend and torch_internals.can_watch_sharing():
        torch_internals.around_sharing(
            lambda *args: current().allocate(*args), lambda *args: current().share(*args)
        )
        if plan.backend == "emulated":
            ForkingPickler.register(torch.UntypedStorage, lambda s: current().reduce_storage(s))
