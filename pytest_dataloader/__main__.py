"""`python -m pytest_dataloader` is the `pytest-dataloader` command."""

import sys

from .cli import main

if __name__ == "__main__":
    sys.exit(main())
