"""Finds the test process's threads that work for a source. A forked trainer has none of them."""

from __future__ import annotations

import threading
import types
from typing import Any

from pytest_dataloader.compat import torch_internals
from pytest_dataloader.objects.graph import attributes, is_a, walk


def serving(source: Any) -> list[str]:
    """The names of those that the source holds, or that work on something which it holds."""
    others = [each for each in threading.enumerate() if each is not threading.current_thread()]
    if not others:
        return []
    # A running iterator has threads too, but the trainer starts one of its own.
    objects = walk({"source": source}, code=True, stop=torch_internals.is_iterator)
    held = {id(value) for _, value in objects}
    return [thread.name for thread in others if held & set(map(id, _works_on(thread)))]


def _works_on(thread: threading.Thread) -> list[Any]:
    own = attributes(thread)
    target = own.get("_target")
    objects = [thread, *own.get("_args", ())]
    if is_a(target, types.MethodType):
        objects.append(target.__self__)  # type: ignore[union-attr]
    return objects
