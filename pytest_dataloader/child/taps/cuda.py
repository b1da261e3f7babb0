"""Notices CUDA use in the trainer and the workers, and simulates it where there is no GPU.

A simulated tensor is a CPU tensor with a mark, which spreads to whatever is computed from it.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from pytest_dataloader.child.taps import simulated_gpu
from pytest_dataloader.compat import torch_internals
from pytest_dataloader.model import changes
from pytest_dataloader.model.origins import origin_of
from pytest_dataloader.model.places import Frame
from pytest_dataloader.objects.exceptions import current_stack
from pytest_dataloader.objects.graph import is_tensor
from pytest_dataloader.objects.structure import leaves

_MARK = "_simulated_cuda"
_MOVES = frozenset({"cuda", "to"})


def is_simulated() -> bool:
    """Whether torch claims a GPU that this process will not use."""
    return bool(watcher and watcher.simulated and torch.cuda.device_count())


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
        pins = name == "pin_memory" or kwargs.get("pin_memory")
        if not (self.active or pins or name in _MOVES or "device" in kwargs) or name == "_parse_to":
            return func(*args, **kwargs)
        target = kwargs.get("device")
        if name == "to" and len(args) > 1 and isinstance(args[1], str | int | torch.device):
            target = args[1]
        to_gpu = name == "cuda" or (simulated_gpu.is_cuda(target) and name != "device")
        from_gpu = any(map(self.on_gpu, _tensors([*args, *kwargs.values()])))
        if to_gpu or pins or (from_gpu and name != "__get__"):
            self.note_use()
        if not self.simulated:
            return func(*args, **kwargs)
        if name == "pin_memory":
            return _copy_as_pinning_does(args[0])
        if pins:
            kwargs = {**kwargs, "pin_memory": False}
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


@changes.condition(
    "`cuda` lets code that needs a GPU run without one.",
    test="test_simulation_is_always_said",
    blind_spot="A caveat says that CUDA was simulated.",
)
def simulate(note_use: Callable[[], None], claim_presence: bool) -> None:
    simulated_gpu.install(note_use, claim_presence)
    torch_internals.around_pin_thread(_watched)


def _watched(real: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """A watcher sees only the threads that have entered it."""
    assert watcher
    with watcher:
        real(*args, **kwargs)
