"""Runs a written script as its reader would: in a new interpreter, from an empty folder."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

_SECONDS = 150
_BROKEN = re.compile(r"^(ImportError|ModuleNotFoundError|NameError|SyntaxError): ", re.M)


@dataclass(frozen=True)
class Outcome:
    #: None if it did not end.
    status: int | None
    output: str

    def objection(self, signs: Sequence[str]) -> str | None:
        """Why this is not the fault that the signs describe."""
        if not self.status:
            return "it did not fail" if self.status == 0 else f"it did not end in {_SECONDS} s"
        text = f"{self.output}\nstatus {self.status}"
        broken = _BROKEN.search(text)
        if all(re.search(sign, text, re.M) for sign in signs) and not (
            broken and broken[1] not in signs
        ):
            return None
        return f"it failed in another way: {self.last_line}"

    @property
    def last_line(self) -> str:
        errors = re.findall(r"^[\w.]+(?:Error|Exception)\b.*", self.output, re.M)
        return str(
            (errors or self.output.strip().splitlines() or [f"status {self.status}"])[-1][:200]
        )


def run_alone(
    source: str, folders: Sequence[str], *args: str, progress: Callable[[str], None] | None = None
) -> Outcome:
    # Entries that supply libraries stay. Those that supply the user's project would hide a need.
    inherited = [
        p for p in os.environ.get("PYTHONPATH", "").split(os.pathsep) if os.path.isdir(f"{p}/torch")
    ]
    with tempfile.TemporaryDirectory(prefix="dl-") as root, tempfile.TemporaryFile() as output:
        (folder := Path(root, "run")).mkdir()
        (folder / "repro.py").write_text(source, encoding="utf-8")
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join([*folders, *inherited]),
            "TMPDIR": root,
        }
        with subprocess.Popen(
            [sys.executable, "repro.py", *args],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        ) as process:
            try:
                deadline = time.monotonic() + _SECONDS
                while (status := process.poll()) is None and time.monotonic() < deadline:
                    time.sleep(0.05)
                    if progress:
                        progress("verifying")
            finally:
                with contextlib.suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
        output.seek(max(0, output.tell() - 2**20))
        return Outcome(status, output.read().decode(errors="replace"))
