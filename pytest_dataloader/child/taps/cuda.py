"""Notices CUDA use in the trainer and the workers, and simulates it where there is no GPU.

A simulated tensor is a CPU tensor with a mark, which spreads to whatever is computed from it.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from pytest_dataloader.compat import patches, torch_internals
from pytest_dataloader.model import changes
from pytest_dataloader.model.origins import origin_of
from pytest_dataloader.model.places import Frame
from pytest_dataloader.model.units import GIB
from pytest_dataloader.objects.exceptions import current_stack
from pytest_dataloader.objects.graph import is_tensor
from pytest_dataloader.objects.structure import leaves

_MARK = "_simulated_cuda"
_MOVES = frozenset({"cuda", "to", "pin_memory"})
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


def is_simulated() -> bool:
    """Whether torch claims a GPU that this process will not use."""
    return bool(watcher and watcher.simulated and torch.cuda.device_count())


def _is_cuda(device: Any) -> bool:
    if isinstance(device, str):
        return device.startswith("cuda")
    return type(device) is int or (isinstance(device, torch.device) and device.type == "cuda")


def _tensors(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        items = value if isinstance(value, list | tuple) else (value,)
        yield from filter(is_tensor, items)


def _marked(tensor: Any) -> bool:
    # Old releases of torch do not show indexing to a mode, so a slice has no mark of its own.
    return _MARK in vars(tensor) or _MARK in vars(torch_internals.base_of(tensor))


def _copy_as_pinning_does(tensor: Any) -> Any:
    """Pinning keeps the strides, and so refuses a view in which elements overlap."""
    is_plain = type(tensor) is torch.Tensor and not (tensor.is_nested or tensor.is_quantized)
    if not (is_plain and tensor.layout == torch.strided):
        return tensor.clone()
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def _with_mark(rebuild: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    tensor = rebuild(*args)
    vars(tensor)[_MARK] = True
    if watcher:
        watcher.active = True
    return tensor


def _reduce_tensor(tensor: Any) -> Any:
    reduced = torch_internals.reduce_tensor(tensor)
    return (_with_mark, reduced) if _marked(tensor) else reduced


@changes.tap(
    "The first use of CUDA in a worker is noted with its stack.",
    test="test_a_simulated_move_is_caught",
)
class Watcher(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, simulated: bool, on_simulation: Callable[[], None]) -> None:
        super().__init__()
        self.simulated, self._on_simulation = simulated, on_simulation
        #: Whether any tensor may be on the GPU. Until then an operation costs one test.
        self.active = False
        self.first_use: tuple[Frame, ...] | None = None

    def note_use(self) -> None:
        self.active = True
        if not self.first_use:
            self.first_use = current_stack()
            if self.simulated:
                self._on_simulation()

    def on_gpu(self, tensor: Any) -> bool:
        return _marked(tensor) if self.simulated else bool(tensor.is_cuda)

    def field_on_gpu(self, batch: Any) -> str | None:
        if self.simulated and not self.active:
            return None
        fields = leaves(batch, "batch")
        return next((path for path, item in fields if is_tensor(item) and self.on_gpu(item)), None)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if not (self.active or name in _MOVES or "device" in kwargs) or name == "_parse_to":
            return func(*args, **kwargs)
        target = kwargs.get("device")
        if name == "to" and len(args) > 1 and isinstance(args[1], str | int | torch.device):
            target = args[1]
        to_gpu = name == "cuda" or (_is_cuda(target) and name != "device")
        from_gpu = any(map(self.on_gpu, _tensors([*args, *kwargs.values()])))
        if to_gpu or name == "pin_memory" or (from_gpu and name != "__get__"):
            self.note_use()
        if not self.simulated:
            return func(*args, **kwargs)
        if name == "pin_memory":
            return _copy_as_pinning_does(args[0])
        if to_gpu:
            return self._mark(self._on_cpu(func, name, args, kwargs))
        result = func(*args, **kwargs)
        if not from_gpu:
            return result
        if name == "cpu" or target is not None:
            return result.clone() if is_tensor(result) and _marked(result) else result
        if name == "__get__":
            return self._attribute(func.__self__.__name__, result)
        if name == "__set__":  # how a module moves its parameters
            self._mark(args[0])
        return result if name == "copy_" else self._mark(result)

    @staticmethod
    def _on_cpu(func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name == "cuda":
            return args[0].clone()
        if "device" in kwargs:
            kwargs = {**kwargs, "device": "cpu"}
        else:
            args = (args[0], "cpu", *args[2:])
        result = func(*args, **kwargs)
        return result.clone() if any(result is arg for arg in args) else result

    def _attribute(self, name: str, value: Any) -> Any:
        # torch's own code would go on to ask for real GPU memory.
        if origin_of(sys._getframe(2).f_code.co_filename) == "torch":
            return self._mark(value)
        answers = {"device": torch.device("cuda", 0), "is_cuda": True, "is_cpu": False}
        return answers[name] if name in answers else self._mark(value)

    @staticmethod
    def _mark(result: Any) -> Any:
        for tensor in _tensors([result]):
            vars(tensor)[_MARK] = True
        return result


watcher: Watcher | None = None


def watch(mode: str, gpu: bool, on_simulation: Callable[[], None]) -> None:
    """Starts watching this thread. A fork inherits the watch, and starts with no use noted."""
    global watcher
    if watcher:
        watcher.first_use = None
        return
    if mode == "off":
        return
    watcher = Watcher(mode == "simulate" or not gpu, on_simulation)
    watcher.__enter__()
    if watcher.simulated:
        for kind in (torch.Tensor, torch.nn.Parameter):
            ForkingPickler.register(kind, _reduce_tensor)
        simulate(watcher.note_use, claim_presence=mode == "simulate")


# What `torch.cuda` and `torch.accelerator` answer about a simulated GPU.


@changes.condition(
    "`cuda` lets code that needs a GPU run without one.",
    test="test_simulation_is_always_said",
    blind_spot="A caveat says that CUDA was simulated.",
)
def simulate(note_use: Callable[[], None], claim_presence: bool) -> None:
    for path, answer in _USES.items():
        _stand_in(path, answer, note_use)
    for path, answer in _PRESENCE.items() if claim_presence else ():
        _stand_in(path, answer, None)
    torch_internals.around_pin_thread(_watched)


def _watched(real: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """A watcher sees only the threads that have entered it."""
    assert watcher
    with watcher:
        real(*args, **kwargs)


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
            return real(*args, **kwargs)
        if note_use:
            note_use()
        return answer

    # pickle looks a function up by its module, and the original may be defined in another.
    stand_in.__module__ = f"torch.{module_name}"
    patches.replace(module, name, stand_in)
