"""Taps a loader's queues, to count what passes and to report what the feeder thread drops.

The queues stay multiprocessing's own, and the trainer and the worker each tap their end. A result
is queued, then pickled by the feeder thread, which moves its tensors to shared memory, and then
sent. The worker's slot counts each stage, and from those counts the trainer knows when the prefetch
is full.
"""

from __future__ import annotations

import functools
import multiprocessing.queues
import queue
import re
import select
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pytest_dataloader.child.taps.reporter import current_reporter
from pytest_dataloader.compat import child_processes, patches
from pytest_dataloader.model import changes
from pytest_dataloader.objects import structure
from pytest_dataloader.objects.graph import is_a
from pytest_dataloader.objects.pickles import find_culprits
from pytest_dataloader.objects.side_table import SideTable
from pytest_dataloader.protocol.progress import Phase
from pytest_dataloader.protocol.usage import Batch

#: A batch's description keeps its largest tensors.
_TENSORS = 32


def _first(value: Any, *_: Any) -> Any:
    return value


class _Parcel:
    """A worker's result. It arrives as the result itself, and tells when it is being pickled."""

    def __init__(self, result: Any, batch: Batch | None) -> None:
        self.result, self.batch, self._seal = result, batch, _Seal(batch)
        self.data = result[-1] if type(result) is tuple else result

    def __reduce__(self) -> tuple[Any, ...]:
        patches.attempt(self._begin_sending)
        return _first, (self.result, self._seal)

    def _begin_sending(self) -> None:
        thread = current_reporter().sharing.thread
        thread.batch, thread.sending = self.batch, True


class _Seal:
    """Pickled after the result, so by then all of its tensors are in shared memory."""

    def __init__(self, batch: Batch | None) -> None:
        self._batch = batch

    def __reduce__(self) -> tuple[Any, ...]:
        patches.attempt(self._report)
        return bool, ()

    def _report(self) -> None:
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


@dataclass
class _End:
    """This process's end of one queue."""

    #: In the trainer: waits for data, and returns False if a worker dies first.
    wait_for: Callable[[Any, float], bool] | None = None
    #: Messages that this process has put and taken.
    puts: int = 0
    taken: int = 0


_ends: SideTable[_End] = SideTable()


def queues_of(process: Any) -> list[Any]:
    arguments = child_processes.arguments_of(process)
    return [each for each in arguments if is_a(each, multiprocessing.queues.Queue)]


def tap_in_trainer(own: Any, wait_for: Callable[[Any, float], bool] | None) -> None:
    # All of a loader's workers share the queue of results.
    if _ends.get(own) is None:
        _tap(own, _End(wait_for))


@changes.tap(
    "Queues count their messages, and tell of an error that their feeder thread would drop.",
    test="test_a_batch_lost_in_the_feeder_thread_is_not_waited_for",
)
def tap_in_worker(own: Any) -> None:
    _tap(own, _End())
    patches.wrap(own, "_send_bytes", _send)


def _tap(own: Any, end: _End) -> None:
    _install()
    _ends.put(own, end)
    # A forked worker's queue has the trainer's stand-in, and must not report twice.
    vars(own).pop("_on_queue_feeder_error", None)
    patches.wrap(own, "_on_queue_feeder_error", _on_feeder_error)


@functools.cache
def _install() -> None:
    patches.wrap(multiprocessing.queues.Queue, "put", _put)
    patches.wrap(multiprocessing.queues.Queue, "get", _get)


def puts_into(own: Any) -> int:
    end = _ends.get(own)
    return end.puts if end else 0


def is_full_pipe(own: Any) -> bool:
    if sys.platform == "win32":
        # It cannot be asked there. It holds only 8 KiB, so any data may be filling it.
        return bool(own._reader.poll())
    poller = select.poll()
    poller.register(own._writer, select.POLLOUT)
    return not poller.poll(0)


def _put(real: Callable[..., Any], /, self: Any, obj: Any, *args: Any, **kwargs: Any) -> Any:
    if end := _ends.get(self):
        reporter = current_reporter()
        if reporter.in_worker:
            obj, reporter.made = _Parcel(obj, reporter.made), None
            if obj.batch and reporter.plan.backend:
                obj.batch.tensors = structure.tensors_among(structure.leaves(obj.data, "batch"))
            reporter.slot.queued += 1
        end.puts += 1
    return real(self, obj, *args, **kwargs)


def _send(real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    reporter = current_reporter()
    reporter.sharing.sweep()
    real(*args, **kwargs)
    reporter.slot.sent += 1
    reporter.slot.ticks += 1


def _get(
    real: Callable[..., Any], /, self: Any, block: bool = True, timeout: float | None = None
) -> Any:
    if not (end := _ends.get(self)):
        return real(self, block, timeout)
    reporter = current_reporter()
    if reporter.in_worker:
        reporter.sharing.sweep()
        reporter.slot.answered, reporter.slot.phase = end.taken, Phase.IDLE
    elif timeout and end.wait_for and not end.wait_for(self._reader, timeout):
        raise queue.Empty
    try:
        message = real(self, block, timeout)
    except queue.Empty:
        raise
    except Exception as error:
        reporter.report(Phase.RECEIVE, error)
        raise
    end.taken += 1
    return message


def _on_feeder_error(real: Callable[..., Any], error: Exception, parcel: Any) -> None:
    reporter = current_reporter()
    if reporter.plan.only_watches:
        # The command's output must stay what it would be.
        real(error, parcel)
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
