"""Versions of installed packages, read without importing them."""

from __future__ import annotations

import importlib.metadata
import sys


def installed(name: str) -> str:
    # A CUDA build's metadata lacks the suffix that tells it from a CPU build.
    if name == "torch" and hasattr(sys.modules.get(name), "__version__"):
        return str(sys.modules[name].__version__)
    try:
        distribution = importlib.metadata.distribution(name)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
    # Parsing all of the metadata would cost every pytest run some milliseconds.
    for line in (distribution.read_text("METADATA") or "")[:2000].splitlines():
        if line.startswith("Version: "):
            return line.removeprefix("Version: ")
    return distribution.version
