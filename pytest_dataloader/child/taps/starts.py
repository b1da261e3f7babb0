"""An experiment: tells who starts each process and thread, in the trainer and in workers."""

from __future__ import annotations

import multiprocessing.process
import os
import subprocess
import threading
from collections.abc import Callable
from typing import Any

from pytest_dataloader.child.taps.reporter import current_reporter
from pytest_dataloader.compat import patches
from pytest_dataloader.model import changes
from pytest_dataloader.objects.exceptions import current_stack
from pytest_dataloader.protocol.progress import Started


@changes.experiment(
    "After epochs that left more and more alive, a longer run notes who starts each.",
    test="test_a_leak_is_named_with_its_line",
)
def install() -> None:
    _tell_of(multiprocessing.process.BaseProcess, "start", lambda args, _: args[0].pid)
    _tell_of(subprocess.Popen, "__init__", lambda args, _: args[0].pid)
    _tell_of(threading.Thread, "start", lambda args, _: args[0].native_id)
    for name in ("fork", "posix_spawn", "posix_spawnp"):
        _tell_of(os, name, lambda _, pid: pid)


def _tell_of(owner: Any, name: str, number_of: Callable[[tuple[Any, ...], Any], int]) -> None:
    def tell(real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = real(*args, **kwargs)
        # `fork` also returns in the child, with 0.
        if number := number_of(args, result):
            reporter = current_reporter()
            called = args[0].name if owner is multiprocessing.process.BaseProcess else None
            reporter.emit(Started(number, reporter.slot.worker, current_stack(), called))
        return result

    patches.wrap(owner, name, tell)
