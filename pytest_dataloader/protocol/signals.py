"""How the supervisor asks a run's processes for evidence: by signals, or on Windows by events."""

from __future__ import annotations

import faulthandler
import os
import signal
import sys
from collections.abc import Callable

from pytest_dataloader.model import changes

#: Asks a stuck process for the errors that it keeps catching. macOS has no signal to spare.
TRACE_ERRORS: int | None

if sys.platform == "win32":
    from pytest_dataloader.system.windows import requests

    DUMP_STACK, REPORT_MEMORY, TRACE_ERRORS = 1, 2, 3
    ask, answer = requests.ask, requests.answer
    answer_in_main_thread = requests.answer_in_main_thread

    def answer_with_stack(request: int, descriptor: int) -> None:
        answer(request, lambda: faulthandler.dump_traceback(descriptor))

else:
    #: Ask a process for its stack, and for what holds its memory. Training code uses the two user
    #: signals, for checkpoints under SLURM, so those serve only where there are no real-time ones.
    if hasattr(signal, "SIGRTMIN"):
        DUMP_STACK, REPORT_MEMORY = signal.SIGRTMIN + 11, signal.SIGRTMIN + 12
        TRACE_ERRORS = signal.SIGRTMIN + 13
    else:
        DUMP_STACK, REPORT_MEMORY, TRACE_ERRORS = signal.SIGUSR1, signal.SIGUSR2, None
    answer_in_main_thread = signal.signal

    def ask(pid: int, request: int) -> None:
        os.kill(pid, request)

    @changes.tap(
        "Windows has no such signals, so there a hidden thread waits for each request.",
        test="test_a_hang_has_its_stack",
        blind_spot="A hang in native code that holds the GIL has its index, and no stack.",
    )
    def answer(request: int, handler: Callable[[], object]) -> None:
        signal.signal(request, lambda *_: handler())

    def answer_with_stack(request: int, descriptor: int) -> None:
        faulthandler.register(request, descriptor, all_threads=True)
