"""What `torch.cuda` and `torch.accelerator` answer about a simulated GPU."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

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
    "accelerator.synchronize": None,
    "accelerator.set_device_index": None,
    "accelerator.current_device_index": 0,
    "accelerator.get_memory_info": (_MEMORY, _MEMORY),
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


def simulate(note_use: Callable[[], None], claim_presence: bool) -> None:
    for path, answer in _USES.items():
        _stand_in(path, answer, note_use)
    for path, answer in _PRESENCE.items() if claim_presence else ():
        _stand_in(path, answer, None)


def _stand_in(path: str, answer: object, note_use: Callable[[], None] | None) -> None:
    """A function of its own for each name, since torch's compiler tells them apart by identity."""
    module_name, name = path.split(".")
    module = getattr(torch, module_name, None)
    if not (real := getattr(module, name, None)):
        return

    @functools.wraps(real)
    def stand_in(*args: Any, **kwargs: Any) -> object:
        by_torch = origin_of(sys._getframe(1).f_code.co_filename) == "torch"
        # torch would go on to ask the accelerator for streams and memory, which it has none of.
        if by_torch and module_name == "accelerator":
            return real(*args, **kwargs)
        if note_use:
            note_use()
        return answer

    setattr(module, name, stand_in)
