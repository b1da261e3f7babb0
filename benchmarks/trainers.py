"""Whether the recommended size holds real training loops, run with no plugin on a real tmpfs."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from pytest_dataloader.model.units import MIB
from pytest_dataloader.system.shm import tmpfs

from .common import ROOT, Lines, python

SCRIPT = Path(__file__).with_name("train.py")
RUNS = 20


def _run_in(size: int, library: str) -> tuple[int, int]:
    """The runs that passed, and the most that the mount held, read every millisecond."""
    command = [sys.executable, str(SCRIPT), library, str(RUNS)]
    peak = 0
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        with subprocess.Popen(
            command,
            cwd=folder,
            env={**os.environ, "PYTHONPATH": str(ROOT)},
            stdout=output,
            stderr=subprocess.DEVNULL,
            preexec_fn=lambda: tmpfs.mount_private(size),
        ) as process:
            while process.poll() is None:
                try:
                    usage = os.statvfs(f"/proc/{process.pid}/root/dev/shm")
                except FileNotFoundError:  # It has just ended.
                    continue
                peak = max(peak, (usage.f_blocks - usage.f_bfree) * usage.f_frsize)
                time.sleep(0.001)
        output.seek(0)
        return output.read().splitlines().count("trained"), peak


def trainers() -> Lines:
    for library in ("lightning", "accelerate", "transformers"):
        with tempfile.TemporaryDirectory() as folder:
            options = "--json", "--start=fork", "--script", str(SCRIPT), "--", library
            answer = python("-m", "pytest_dataloader", "size", *options, folder=Path(folder))
        size = json.loads(answer)["recommended"]
        passed, peak = _run_in(size, library)
        text = (
            f"{library}: {passed} of {RUNS} pass in the recommended {size // MIB} MiB, which is "
            f"{size / peak:.2f} times their peak of {peak / MIB:.0f} MiB"
        )
        yield text, passed == RUNS and size <= 1.5 * peak
