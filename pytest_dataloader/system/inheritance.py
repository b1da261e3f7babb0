"""What a process passes on to a new interpreter, and what that interpreter reads only once.

A warm worker has these from its template. So it is like a cold one only while they are the same in
the process that asks for it.
"""

from __future__ import annotations

import ctypes
import multiprocessing.spawn
import multiprocessing.util
import os
import signal
import sys
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

#: The variables that the native code of Python, the C library, torch and NumPy reads as it starts.
_NATIVE_PREFIXES = (
    *("PYTHON", "COVERAGE_", "COV_CORE_", "OPENSSL_"),
    *("LD_", "DYLD_", "GLIBC", "MALLOC", "MIMALLOC_", "TCMALLOC_", "LANG", "LC_", "LOCPATH", "TZ"),
    *("OMP_", "GOMP_", "KMP_", "MKL", "OPENBLAS_", "GOTO", "BLIS_", "VECLIB_", "NPY_", "NUMPY_"),
    *("TORCH_", "PYTORCH_", "ATEN_", "C10_", "CAFFE2_", "GLOG_", "THP_", "KINETO_", "FBGEMM_"),
    *("DNNL_", "ONEDNN_", "CUDA_", "HIP_", "HSA_", "ROCR_"),
)
#: The terminal's library and pytest set these in every run.
_ALWAYS_CHANGING = ("COLUMNS", "LINES", "PYTEST_CURRENT_TEST")


@dataclass(frozen=True)
class Inheritance:
    #: What starts an interpreter for multiprocessing, with such options as `-O`.
    python: list[str]
    environment: dict[str, str]
    #: All the rest, by a name that fits in a sentence.
    state: dict[str, object]

    @classmethod
    def now(cls) -> Inheritance:
        util: Any = multiprocessing.util
        program = os.fsdecode(multiprocessing.spawn.get_executable())
        return cls([program, *util._args_from_interpreter_flags()], _environment(), _state())

    def change_in(self, later: Inheritance, read: Collection[str] | None) -> str | None:
        """The first difference that counts.

        `read` has the variables that Python code has read. None says that any may have been.
        """
        if later.python != self.python:
            return "the interpreter's command"
        changed = {name for name, _ in self.environment.items() ^ later.environment.items()}
        for name in sorted(changed.difference(_ALWAYS_CHANGING)):
            if read is None or name in read or name.startswith(_NATIVE_PREFIXES):
                return f"the variable {name}"
        return next((name for name in self.state if self.state[name] != later.state[name]), None)


def _environment() -> dict[str, str]:
    """`os.environ` lacks what `os.putenv` and native code have set, and a child gets that too."""
    if sys.platform != "linux":
        return dict(os.environ)
    entries = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ")
    found: dict[str, str] = {}
    position = 0
    while entries and (entry := entries[position]) is not None:
        name, _, value = os.fsdecode(entry).partition("=")
        if name:
            found.setdefault(name, value)
        position += 1
    return found


def _state() -> dict[str, object]:
    import resource  # Windows has none.

    # A worker is given its trainer's limit on open files.
    limits = [name for name in dir(resource) if name.startswith("RLIMIT_")]
    limits = [name for name in limits if getattr(resource, name) != resource.RLIMIT_NOFILE]
    ignored = [each for each in signal.valid_signals() if signal.getsignal(each) == signal.SIG_IGN]
    return {
        **{name: resource.getrlimit(getattr(resource, name)) for name in limits},
        "the user or the group": (os.getuid(), os.geteuid(), os.getgid(), os.getegid()),
        "the priority": os.getpriority(os.PRIO_PROCESS, 0),
        "the CPU affinity": os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None,
        "the set of ignored signals": set(ignored),
        "the set of blocked signals": signal.pthread_sigmask(signal.SIG_BLOCK, ()),
    }
