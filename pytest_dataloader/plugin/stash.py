"""What the plugin's parts hand each other through pytest's config."""

from __future__ import annotations

from typing import Any

import pytest

#: The runs of the test that is in progress, in their JSON form.
RUNS = pytest.StashKey[list[dict[str, Any]]]()
#: The terminal, which stays reachable while a test's output is captured.
TERMINAL = pytest.StashKey[int]()
