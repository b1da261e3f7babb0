"""Cold spawn is the default, though most tests use warm for speed. Both must give one finding."""

import threading

import loaders
import pytest
from loaders import Blocks, Numbers, Stream


def returns_a_lock():
    return threading.Lock()


@pytest.mark.parametrize(
    ("code", "source", "settings"),
    [
        ("dataset-error", Numbers(at=3, fault=loaders.missing), {}),
        ("worker-crash", Numbers(at=3, fault=loaders.segfault), {}),
        ("unpicklable-batch", Numbers(at=3, fault=returns_a_lock), {}),
        ("unpicklable-callable", Numbers(fault=lambda: 0), {}),
        ("shm-exhausted", Blocks(), {"shm": "3M"}),
        ("duplicate-samples", Stream(sharded=False), {"workers": 2}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_cold_and_warm_agree(find, code, source, settings):
    cold, warm = (
        find(code, source, "spawn", {"workers": 1, "spawn": spawn, **settings}, batch_size=None)
        for spawn in ("cold", "warm")
    )
    assert (cold.indices, cold.culprits) == (warm.indices, warm.culprits)
    assert cold.text.partition("\n")[0] == warm.text.partition("\n")[0]
