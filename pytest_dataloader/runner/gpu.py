"""What the controller knows of the GPU, and of whether its forks can still use it."""

from __future__ import annotations

import warnings

import torch

from pytest_dataloader.compat import torch_internals
from pytest_dataloader.system import processes

_PROBE_SECONDS = 60.0


def has_gpu() -> bool:
    """Asks without initialising CUDA, which would spoil every later fork."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return bool(torch.cuda.device_count())


def why_a_fork_fails() -> str | None:
    """What this process has done that leaves its forks unable to use the GPU or autograd.

    Neither shows in the process itself, so a fork is asked.
    """
    if is_initialised():
        return "the test process has initialised CUDA"
    if not has_gpu():
        return None
    answer = processes.ask_a_fork(_try_in_fork, _PROBE_SECONDS)
    return "a fork of the test process crashes on the GPU" if answer is None else answer or None


def _try_in_fork() -> str:
    if torch_internals.cuda_is_lost_to_fork():
        return "the test process has touched CUDA, as torch.cuda.is_available() does"
    try:
        with torch.inference_mode(False), torch.enable_grad():
            torch.ones(1, requires_grad=True).sum().backward()
    except RuntimeError:
        return "the test process has run backward() on a machine with a GPU"
    return ""


def is_initialised() -> bool:
    return bool(torch.cuda.is_initialized())
