"""Runs a written script as its reader would: in a new interpreter, from an empty folder.

`make.py` calls it, in the controller. The script has a session of its own, so that it and its
workers are all killed when `run_alone` returns, however that happens.
"""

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

#: This leaves a slow machine time to start workers and to wait out a script's own timeout.
_SECONDS = 150
_POLL_SECONDS = 0.05
#: The signs of a fault are at the end of the output, so only this much of it is read.
_TAIL_BYTES = 2**20
_LONGEST_LINE = 200
#: These errors mean that the script was written wrongly, unless one is the fault itself.
_BROKEN = re.compile(r"^(ImportError|ModuleNotFoundError|NameError|SyntaxError): ", re.M)


@dataclass(frozen=True)
class Outcome:
    #: None if it did not end.
    status: int | None
    output: str

    def objection(self, signs: Sequence[str]) -> str | None:
        """Why this is not the fault that the signs describe."""
        if self.status is None:
            return f"it did not end in {_SECONDS} s"
        if self.status == 0:
            return "it did not fail"
        text = f"{self.output}\nstatus {self.status}"
        broken = _BROKEN.search(text)
        is_broken = broken and broken[1] not in signs
        if not is_broken and all(re.search(sign, text, re.M) for sign in signs):
            return None
        return f"it failed in another way: {self.last_line}"

    @property
    def last_line(self) -> str:
        """The last that names an error, if there is one."""
        errors: list[str] = re.findall(r"^[\w.]+(?:Error|Exception)\b.*", self.output, re.M)
        lines = errors or self.output.strip().splitlines()
        if not lines:
            return f"status {self.status}"
        return lines[-1][:_LONGEST_LINE]


def run_alone(
    source: str, folders: Sequence[str], *args: str, progress: Callable[[str], None] | None = None
) -> Outcome:
    with tempfile.TemporaryDirectory(prefix="dl-") as root, tempfile.TemporaryFile() as output:
        folder = Path(root, "run")
        folder.mkdir()
        (folder / "repro.py").write_text(source, encoding="utf-8")
        with subprocess.Popen(
            [sys.executable, "repro.py", *args],
            cwd=folder,
            env={**os.environ, "PYTHONPATH": _python_path(folders), "TMPDIR": root},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        ) as process:
            try:
                status = _wait(process, progress)
            finally:
                with contextlib.suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
        output.seek(max(0, output.tell() - _TAIL_BYTES))
        return Outcome(status, output.read().decode(errors="replace"))


def _python_path(folders: Sequence[str]) -> str:
    """Entries that supply libraries stay. One that supplies the project would hide a need of it."""
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    libraries = [entry for entry in inherited if os.path.isdir(f"{entry}/torch")]
    return os.pathsep.join([*folders, *libraries])


def _wait(process: subprocess.Popen[bytes], progress: Callable[[str], None] | None) -> int | None:
    deadline = time.monotonic() + _SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        if progress:
            progress("verifying")
    return process.returncode
