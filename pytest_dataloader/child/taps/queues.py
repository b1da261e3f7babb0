"""The loader's queues, which count what passes and report what the feeder thread drops.

The trainer's `WorkerContext` makes them, and both ends use them. A result is queued, then pickled
by the feeder thread, which moves its tensors to shared memory, and then sent. The worker's slot
counts each stage, and from those counts the trainer knows when the prefetch is full.
"""

from __future__ import annotations

import multiprocessing.queues
import queue
import re
import select
import sys
import traceback
from collections.abc import Callable
from typing import Any

from pytest_dataloader.child.taps.reporter import current_reporter
from pytest_dataloader.objects import structure
from pytest_dataloader.objects.pickles import find_culprits
from pytest_dataloader.protocol.batches import Batch
from pytest_dataloader.protocol.progress import Phase

#: A batch's description keeps its largest tensors.
_TENSORS = 32


def _first(value: Any, *_: Any) -> Any:
    return value


class _Parcel:
    """A worker's result. It arrives as the result itself, and tells when it is being pickled."""

    def __init__(self, result: Any, batch: Batch | None) -> None:
        self.result, self.batch = result, batch
        self.data = result[-1] if type(result) is tuple else result

    def __reduce__(self) -> tuple[Any, ...]:
        thread = current_reporter().sharing.thread
        thread.batch, thread.sending = self.batch, True
        return _first, (self.result, _Seal(self.batch))


class _Seal:
    """Pickled after the result, so by then all of its tensors are in shared memory."""

    def __init__(self, batch: Batch | None) -> None:
        self._batch = batch

    def __reduce__(self) -> tuple[Any, ...]:
        reporter = current_reporter()
        if batch := self._batch:
            if reporter.plan.backend != "estimated":
                # Less what collate freed again, and what was shared before.
                batch.shared = min(batch.shared, structure.shared_bytes(batch.tensors))
            else:
                batch.shared = structure.shared_bytes(batch.tensors)
            largest = set(sorted(batch.tensors, key=lambda each: -each.storage_bytes)[:_TENSORS])
            batch.tensors = tuple(each for each in batch.tensors if each in largest)
            reporter.emit(batch)
        reporter.slot.pickled += 1
        return bool, ()


class CountingQueue(multiprocessing.queues.Queue):  # type: ignore[type-arg]
    _reader: Any
    _writer: Any
    _send_bytes: Callable[[bytes], None]
    #: Messages that this process has put and taken.
    puts = taken = 0
    #: In the trainer: waits for data, and returns False if a worker dies first.
    wait_for: Callable[[Any, float], bool] | None = None

    def is_full_pipe(self) -> bool:
        if sys.platform == "win32":
            # It cannot be asked there. It holds only 8 KiB, so any data may be filling it.
            return bool(self._reader.poll())
        poller = select.poll()
        poller.register(self._writer, select.POLLOUT)
        return not poller.poll(0)

    def put(self, obj: Any, block: bool = True, timeout: float | None = None) -> None:
        reporter = current_reporter()
        if reporter.in_worker:
            if not self.puts:
                self._send_bytes = self._send_and_count
            obj, reporter.made = _Parcel(obj, reporter.made), None
            if obj.batch and reporter.plan.backend:
                obj.batch.tensors = structure.tensors_among(structure.leaves(obj.data, "batch"))
            reporter.slot.queued += 1
        self.puts += 1
        super().put(obj, block, timeout)

    def _send_and_count(self, data: bytes) -> None:
        reporter = current_reporter()
        reporter.sharing.sweep()
        self._writer.send_bytes(data)
        reporter.slot.sent += 1
        reporter.slot.ticks += 1

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        reporter = current_reporter()
        if reporter.in_worker:
            reporter.sharing.sweep()
            reporter.slot.answered, reporter.slot.phase = self.taken, Phase.IDLE
        elif timeout and self.wait_for and not self.wait_for(self._reader, timeout):
            raise queue.Empty
        try:
            message = super().get(block, timeout)
        except queue.Empty:
            raise
        except Exception as error:
            reporter.report(Phase.RECEIVE, error)
            raise
        self.taken += 1
        return message

    @staticmethod
    def _on_queue_feeder_error(error: Exception, parcel: Any) -> None:
        reporter = current_reporter()
        if reporter.plan.only_watches:
            # The command's output must stay what it would be.
            traceback.print_exc()
        batch = parcel.batch if isinstance(parcel, _Parcel) else None
        if batch is None:
            reporter.report(Phase.SEND, error)
        elif not _is_past_the_cut(batch):
            culprits = find_culprits({"batch": parcel.data})
            indices = batch.indices
            listed = type(parcel.data) is list and len(parcel.data) == len(indices)
            if listed and culprits:
                found = (re.match(r"batch\[(\d+)\]", culprit.path) for culprit in culprits)
                indices = tuple(dict.fromkeys(indices[int(m[1])] for m in found if m)) or indices
            facts = {"indices": indices, "request": batch.request, "culprits": culprits}
            reporter.report(Phase.SEND, error, place=batch.place, **facts)
        reporter.slot.pickled += 1
        reporter.slot.sent += 1


def _is_past_the_cut(batch: Batch) -> bool:
    """A batch that was only prefetched may or may not be made, so it cannot decide a verdict."""
    from torch.utils.data import get_worker_info

    limit, info = current_reporter().plan.settings.batches, get_worker_info()
    if not limit or not info or batch.request is None:
        return False
    return bool(batch.place.fetch * info.num_workers + batch.place.worker >= limit)
