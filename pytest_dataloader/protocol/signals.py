"""The signals by which the supervisor asks a run's processes for evidence."""

from __future__ import annotations

import signal

#: Ask a process for its stack, and for what holds its memory. Training code uses the two user
#: signals, for checkpoints under SLURM, so those serve only where there are no real-time ones.
if hasattr(signal, "SIGRTMIN"):
    DUMP_STACK, REPORT_MEMORY = signal.SIGRTMIN + 11, signal.SIGRTMIN + 12
else:
    DUMP_STACK, REPORT_MEMORY = signal.SIGUSR1, signal.SIGUSR2

#: Asks a stuck process for the errors that it keeps catching. The user signals are both taken.
TRACE_ERRORS = signal.SIGRTMIN + 13 if hasattr(signal, "SIGRTMIN") else None
