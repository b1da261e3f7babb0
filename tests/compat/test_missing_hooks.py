"""A torch release that lacks a private name: less is known, and no verdict is wrong."""

import loaders
import pytest
from loaders import Blocks, Numbers

from pytest_dataloader.compat import torch_internals


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("_KIND", None),
        ("_ITERATOR", None),
        ("_WRAPPER", None),
        ("_ALLOCATORS", ("_gone", "_gone_too")),
    ],
)
def test_verdicts_hold_without_a_hook(run, find, monkeypatch, name, value):
    monkeypatch.setattr(torch_internals, name, value)
    healthy = run(Blocks(), settings={"shm": "7M"})
    assert healthy.ok and "lacks" in healthy.caveats[0]
    find("shm-exhausted", Blocks(), settings={"shm": "3M"})
    find("worker-crash", Numbers(at=1, fault=loaders.segfault))
    for start in ("main", "fork"):
        assert (
            "no such record"
            in find("dataset-error", Numbers(at=1, fault=loaders.missing), start).text
        )
