"""A pytest plugin for the acceptance run: the referee must agree with each loud verdict.

`CONFIRM` names the variants of the corpus's loud cases that get a referee: `broken`, `fixed`.
"""

from __future__ import annotations

import os
from collections import Counter
from pathlib import Path
from typing import Any

import pytest

from pytest_dataloader.plugin.stash import runs_on

LOUD = Path(__file__).parents[2] / "shared" / "corpus" / "loud"
#: Why the referee may be unable to rule. The corpus's CUDA cases run on a simulated GPU.
EXCUSE = "it would need a real GPU"

rulings: Counter[str] = Counter()
unexcused: list[str] = []


def pytest_collection_modifyitems(items: list[pytest.Function]) -> None:
    variants = os.environ.get("CONFIRM", "broken").split(",")
    for item in items:
        is_loud = (LOUD / item.path.name.removeprefix("test_")).exists()
        if is_loud and item.originalname.removeprefix("test_") in variants:
            item.add_marker(pytest.mark.dataloader(confirm=True))


def pytest_runtest_logreport(report: Any) -> None:
    for run in runs_on(report):
        if ruling := run["referee"]:
            rulings[ruling] += 1
            if ruling != "agrees" and not any(EXCUSE in each for each in run["caveats"]):
                unexcused.append(f"{run['nodeid']}: {run['caveats']}")


def pytest_unconfigure(config: pytest.Config) -> None:
    """The acceptance script shows neither pytest's output nor its status, so a file tells."""
    if not hasattr(config, "workerinput"):
        verdict = "agreed" if rulings["agrees"] and not unexcused else "disagreed"
        lines = [f"the referee: {dict(rulings)}", *unexcused, verdict]
        Path(os.environ["RULINGS"]).write_text("\n".join(lines) + "\n")
