"""The end of a process that is a fork, and that plays one which is not."""

from __future__ import annotations

import atexit
import gc
import importlib.machinery
import logging
import sys
import weakref
from typing import Any

from pytest_dataloader.compat import exit_handlers
from pytest_dataloader.model.origins import origin_of


class WorkerExit:
    """Ends a warm worker as a new interpreter ends, short of taking torch itself apart."""

    def __init__(self) -> None:
        exit_handlers.forget_handlers()
        atexit.register(logging.shutdown)
        self._inherited = len(sys.modules)
        self._opened_library = False
        sys.addaudithook(self._hear)

    def _hear(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "ctypes.dlopen" and args[0]:
            self._opened_library = True

    def _new_modules(self) -> list[str]:
        return list(sys.modules)[self._inherited :]

    def has_native_code(self) -> bool:
        """Native libraries have exit hooks of their own, which only a real exit runs."""
        extensions = tuple(importlib.machinery.EXTENSION_SUFFIXES)
        modules = (sys.modules[name] for name in self._new_modules())
        files = (vars(each).get("__file__") for each in modules if type(each) is type(sys))
        return self._opened_library or any(
            str(file).endswith(extensions) and origin_of(file) in ("library", "user")
            for file in files
            if file
        )

    def run_python_hooks(self) -> None:
        """The exit handlers, and then the finalizers of what the worker's modules hold.

        What the dataset and `worker_init_fn` lead to stays alive, as it does in a real worker.
        """
        exit_handlers.run_handlers()
        modules = [sys.modules.pop(name) for name in reversed(self._new_modules())]
        survivors = [weakref.ref(each) for each in modules if type(each) is type(sys)]
        del modules
        gc.collect()
        for module in filter(None, (each() for each in survivors)):
            vars(module).clear()
        gc.collect()
