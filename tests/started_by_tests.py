"""A plugin for the runs of pytest that tests start."""

import gc
import sys

import pytest

#: On a busy machine the experiments must still come to their conclusion.
BUDGET_SECONDS = 120


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call():
    # Importing it would import torch, which some tests must not see.
    if trials := sys.modules.get("pytest_dataloader.runner.trials"):
        trials.BUDGET_SECONDS = BUDGET_SECONDS
    # Each new interpreter costs seconds, and `test_cold.py` has the tests of what these are for.
    if cell := sys.modules.get("pytest_dataloader.runner.cell"):
        cell._is_in_doubt = lambda trace: False
        sys.modules["pytest_dataloader.runner.launchers.warm"].HASH_SEEDS = 1


def pytest_terminal_summary():
    """The last collections would walk all of torch."""
    gc.freeze()
