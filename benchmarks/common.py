"""What the benchmarks share."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

#: A measurement in words, and whether it meets its target.
Lines = Iterator[tuple[str, bool]]
ROOT = Path(__file__).parents[1]
#: A reaper has this many seconds to clean up after pytest is gone.
GRACE = 15


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def tagged_processes(tag: str) -> int:
    environments = [each.info["environ"] or {} for each in psutil.process_iter(["environ"])]
    return sum(each.get("SOAK") == tag for each in environments)


@contextlib.contextmanager
def project(test: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "pytest.ini").write_text("[pytest]\n")
        Path(folder, "test_it.py").write_text(test)
        yield Path(folder)


def python(*args: str, folder: Path = ROOT, **variables: str) -> str:
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **variables}
    # Without compiled files, every process would compile the plugin again.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    done = subprocess.run(
        [sys.executable, *args],
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        raise RuntimeError(done.stdout[-3000:] + done.stderr[-3000:])
    return done.stdout
