"""What `torch.cuda` and `torch.accelerator` answer about a GPU that is simulated.

The answers are the same on a CPU build of torch, and on a CUDA build that finds no GPU.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from pytest_dataloader.compat import patches
from pytest_dataloader.model import changes
from pytest_dataloader.model.origins import origin_of
from pytest_dataloader.model.units import GIB

_NAME, _MEMORY, _CAPABILITY = "Simulated GPU", 16 * GIB, (8, 0)
_PROPERTIES = SimpleNamespace(
    name=_NAME,
    total_memory=_MEMORY,
    major=_CAPABILITY[0],
    minor=_CAPABILITY[1],
    multi_processor_count=64,
    max_threads_per_multi_processor=2048,
    warp_size=32,
    is_integrated=0,
    is_multi_gpu_board=0,
)


def is_cuda(device: Any) -> bool:
    if isinstance(device, str):
        return device.startswith("cuda")
    return type(device) is int or (isinstance(device, torch.device) and device.type == "cuda")


class _Finished:
    """All simulated work is done at once, so nothing is ever waited for."""

    device = torch.device("cuda", 0)

    def query(self) -> bool:
        return True

    def synchronize(self, *args: Any, **kwargs: Any) -> None:
        pass

    wait = wait_event = wait_stream = synchronize


class _Event(_Finished):
    _seconds = 0.0

    def record(self, stream: Any = None) -> None:
        self._seconds = time.perf_counter()

    def elapsed_time(self, end_event: _Event) -> float:
        return 1000 * (end_event._seconds - self._seconds)


class _Stream(_Finished, contextlib.nullcontext[Any]):
    def record_event(self, event: _Event | None = None) -> _Event:
        event = event or _Event()
        event.record()
        return event

    def is_capturing(self) -> bool:
        return False


_DEFAULT_STREAM = _Stream()
_RNG_STATE = functools.partial(torch.zeros, 16, dtype=torch.uint8)
#: On a real GPU these calls initialise CUDA, so each counts as a use of it.
_USES: dict[str, object] = {
    "cuda.init": None,
    "cuda.synchronize": None,
    "cuda.set_device": None,
    "cuda.current_device": 0,
    "cuda.get_device_name": _NAME,
    "cuda.get_device_properties": _PROPERTIES,
    "cuda.get_device_capability": _CAPABILITY,
    "cuda.is_bf16_supported": True,
    "cuda.mem_get_info": (_MEMORY, _MEMORY),
    "cuda.current_stream": _DEFAULT_STREAM,
    "cuda.default_stream": _DEFAULT_STREAM,
    "cuda.set_stream": None,
    "cuda.get_rng_state": _RNG_STATE,
    "cuda.get_rng_state_all": lambda: [_RNG_STATE()],
    "cuda.initial_seed": 0,
    "cuda.ipc_collect": None,
    "cuda.reset_peak_memory_stats": None,
    "cuda.reset_accumulated_memory_stats": None,
    "cuda.set_per_process_memory_fraction": None,
    "accelerator.synchronize": None,
    "accelerator.set_device_index": None,
    "accelerator.current_device_index": 0,
    "accelerator.get_memory_info": (_MEMORY, _MEMORY),
    "accelerator.current_stream": _DEFAULT_STREAM,
    "accelerator.set_stream": None,
    "accelerator.reset_peak_memory_stats": None,
    "accelerator.reset_accumulated_memory_stats": None,
}
#: These only ask whether there is a GPU.
_PRESENCE: dict[str, object] = {
    "cuda.is_available": True,
    "cuda.device_count": 1,
    "cuda.is_current_stream_capturing": False,
    "accelerator.is_available": True,
    "accelerator.device_count": 1,
    "accelerator.current_accelerator": torch.device("cuda"),
}
#: What torch itself is told. In a CUDA build the real functions would ask our `cuda.is_available`.
_ABSENCE: dict[str, object] = {
    "accelerator.is_available": False,
    "accelerator.device_count": 0,
    "accelerator.current_accelerator": None,
}


@changes.condition(
    "What torch tells of a simulated GPU is made up.",
    test="test_a_step_that_is_written_for_a_gpu_runs",
)
def install(note_use: Callable[[], None], claim_presence: bool) -> None:
    for path, answer in _USES.items():
        _stand_in(path, answer, note_use)
    _make_instead(torch.cuda.Stream, _Stream, note_use)
    # CUDA makes an event only when it is first recorded.
    _make_instead(torch.cuda.Event, _Event, lambda: None)
    for name in ("__enter__", "__exit__"):
        patches.wrap(torch.cuda.device, name, lambda *_, **__: None)
    # torch would refuse a simulated stream as an argument.
    patches.wrap(torch.Tensor, "record_stream", lambda *_, **__: None)
    if claim_presence:
        for path, answer in _PRESENCE.items():
            _stand_in(path, answer, None)
        _replace_generator_class(note_use)


def _stand_in(path: str, answer: object, note_use: Callable[[], None] | None) -> None:
    """A function of its own for each name, since torch's compiler tells them apart by identity."""
    module_name, name = path.split(".")
    module = getattr(torch, module_name, None)
    if not (real := getattr(module, name, None)):
        return

    @functools.wraps(real)
    def stand_in(*args: Any, **kwargs: Any) -> object:
        caller = sys._getframe(1)
        by_torch = origin_of(caller.f_code.co_filename) == "torch"
        by_loader = caller.f_globals.get("__name__", "").startswith("torch.utils.data.")
        # A loader only pins. The rest of torch would go on to ask the accelerator for streams and
        # memory, which it has none of.
        if by_torch and not by_loader and module_name == "accelerator":
            return _ABSENCE[path] if path in _ABSENCE else real(*args, **kwargs)
        if note_use:
            note_use()
        return answer() if callable(answer) else answer

    # pickle looks a function up by its module, and the original may be defined in another.
    stand_in.__module__ = f"torch.{module_name}"
    # Its neighbours there call it by that module's name for it.
    for owner in {module, sys.modules.get(real.__module__)}:
        if getattr(owner, name, None) is real:
            patches.replace(owner, name, stand_in)


def _make_instead(real: type, simulated: type, note_use: Callable[[], None]) -> None:
    """The class itself stays, since torch's compiler checks its bases."""

    def new(*args: Any, **kwargs: Any) -> object:
        note_use()
        return simulated()

    patches.wrap(real, "__new__", new)


def _replace_generator_class(note_use: Callable[[], None]) -> None:
    """A native class cannot be patched, and `type(x) is torch.Generator` is false for this one.

    So it is put in place only where the user has asked for a simulation.
    """
    real: Any = torch.Generator

    class MakesRealOnes(type(real)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is not stand_in:
                return super().__call__(*args, **kwargs)
            if not any(map(is_cuda, [*args, *kwargs.values()])):
                return real(*args, **kwargs)
            note_use()
            return real()

        def __instancecheck__(cls, instance: object) -> bool:
            return issubclass(type(instance), cls)

        def __subclasscheck__(cls, kind: type) -> bool:
            return (real if cls is stand_in else cls) in kind.__mro__

    stand_in = MakesRealOnes("Generator", (real,), {"__module__": "torch"})
    patches.replace(torch, "Generator", stand_in)
