"""Notices that a source asks `torch.distributed` something, in the trainer or in a worker."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Callable
from typing import Any

from pytest_dataloader.child.taps.reporter import current_reporter
from pytest_dataloader.compat import torch_internals
from pytest_dataloader.model import changes
from pytest_dataloader.model.origins import origin_of
from pytest_dataloader.protocol.progress import AskedForRanks

_ANSWERING = os.path.join("distributed", "distributed_c10d.py")
#: Of torch's own code, only this asks for the source's sake. Every `DataLoader` asks too.
_SAMPLER = os.path.join("utils", "data", "distributed.py")


@changes.tap(
    "A source that asks for its rank is also tried with two ranks.",
    test="test_only_a_source_that_asks_is_tried_with_ranks",
    blind_spot="A source that only reads RANK from the environment is not. `looks` says so.",
)
def install() -> None:
    has_told = False

    def tell(real: Callable[..., Any], /, *args: Any) -> Any:
        nonlocal has_told
        if not has_told and _is_sources_question():
            has_told = True
            current_reporter().emit(AskedForRanks())
        return real(*args)

    torch_internals.around_default_group(tell)


def _is_sources_question() -> bool:
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1)))
    for file in files:
        if origin_of(file) != "plugin" and not file.endswith(_ANSWERING):
            return origin_of(file) in ("user", "library") or file.endswith(_SAMPLER)
    return False
