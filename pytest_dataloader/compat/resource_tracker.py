"""Keeps a ledger of the named semaphores and memory blocks that a run makes.

multiprocessing's resource tracker removes those when the last process that shares it has ended.
A run may end with every process killed, so the reaper plays the ledger back in its place.

A trainer's own tracker would act only after the trainer's end, so there the ledger stands in for
it, and no process need be started. A forked worker whose trainer has no tracker starts a real one,
as it does in training: that one acts when the worker leaves, and the next epoch may notice.
"""

from __future__ import annotations

import contextlib
import multiprocessing.resource_tracker
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

from pytest_dataloader.compat import patches
from pytest_dataloader.model import changes
from pytest_dataloader.system.shm import SHM

_module: Any = multiprocessing.resource_tracker
_STANDING_IN, _COPIED = "resources", "resources-copied"
_APPEND = os.O_CREAT | os.O_WRONLY | os.O_APPEND


def blocks_now() -> set[str]:
    return set(os.listdir(SHM)) if os.path.isdir(SHM) else set()


def copy_messages(folder: str, before: set[str], on_spared: Callable[[str], None]) -> None:
    """Leaves the tracker real, and notes what it is told. It is not told of the blocks `before`."""
    tracker = _module._resource_tracker

    def send_and_note(send: Callable[..., None], command: str, name: str, kind: str) -> None:
        if name.lstrip("/") in before:
            on_spared(name)
            return
        with contextlib.suppress(OSError), open(os.path.join(folder, _COPIED), "a") as ledger:
            ledger.write(f"{command}:{name}:{kind}\n")
        send(command, name, kind)

    patches.wrap(tracker, "_send", send_and_note)


@changes.tap(
    "Named memory must be removed even when every process is killed. A worker that would start a "
    "tracker of its own still does.",
    test="block_made_by_a_worker",
    blind_spot="A block from before the run is never removed, and a caveat says where training "
    "would.",
)
def stand_in(folder: str, caveat: Callable[[str], None]) -> None:
    """Runs in the trainer, before any of the user's code."""
    if sys.platform == "win32":
        # Windows itself removes these with their last handle.
        return
    tracker = _module._resource_tracker
    # The test may have made the block that the dataset uses, and so have started a tracker.
    inherited = tracker._fd is not None
    tracker.__init__()
    ledger = tracker._fd = os.open(os.path.join(folder, _STANDING_IN), _APPEND)
    before = blocks_now()

    def spared(name: str) -> None:
        caveat(
            f"a forked worker attached to the shared-memory block {name}, which was there before "
            "the run; in training, that worker's exit would remove the block"
        )

    def after_fork() -> None:
        if tracker._fd == ledger and not os.fstat(ledger).st_size:
            tracker.__init__()
            copy_messages(folder, before, spared)

    if not inherited:
        os.register_at_fork(after_in_child=after_fork)


def play_back(folder: str, before: set[str]) -> None:
    """Runs in the reaper, when the run's processes are gone."""
    paths = [os.path.join(folder, name) for name in (_STANDING_IN, _COPIED)]
    ledgers = [path for path in paths if os.path.exists(path) and os.path.getsize(path)]
    # A worker that attaches to a block registers it too, but that block is the test's.
    if ledgers and (remove := _module._CLEANUP_FUNCS.get("shared_memory")):
        _module._CLEANUP_FUNCS["shared_memory"] = lambda name: (
            name.lstrip("/") in before or remove(name)
        )
    warnings.simplefilter("ignore")
    for path in ledgers:
        _module.main(os.open(path, os.O_RDONLY))
