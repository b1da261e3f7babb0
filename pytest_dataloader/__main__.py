"""`python -m pytest_dataloader` is the `pytest-dataloader` command."""

import sys

from pytest_dataloader.cli import main

if __name__ == "__main__":
    sys.exit(main())
