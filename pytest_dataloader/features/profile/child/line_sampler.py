"""Has py-spy sample this process from outside, which slows it by nothing, and adds up its lines."""

from __future__ import annotations

import collections
import contextlib
import json
import linecache
import os
import shutil
import signal
import subprocess
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pytest_dataloader.features.profile.result import Line
from pytest_dataloader.model.origins import origin_of
from pytest_dataloader.system import processes

_LISTED, _LEAST_SHARE = 5, 0.03
_OPTIONS = "--format=speedscope", "--rate=200", "--idle", "--nonblocking", "--full-filenames"


@contextlib.contextmanager
def sampling(folder: str, caveats: list[str]) -> Iterator[list[Line]]:
    """The list is filled when the block ends. If it cannot be, a caveat says why."""
    lines: list[Line] = []
    program = shutil.which("py-spy", path=sysconfig.get_path("scripts")) or shutil.which("py-spy")
    if not program:
        caveats.append("no lines were timed; that needs `pip install py-spy`")
        yield lines
        return
    processes.let_children_read_memory()
    output = Path(folder, "lines.json")
    command = [program, "record", f"--pid={os.getpid()}", f"--output={output}", *_OPTIONS]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=subprocess.STDOUT, text=True) as spy:
        assert spy.stdout
        # It prints a line when it has begun to sample, or when it cannot.
        said = spy.stdout.readline()
        try:
            yield lines
        finally:
            spy.send_signal(signal.SIGINT)
            spy.stdout.read()
    if output.exists():
        lines += slowest(json.loads(output.read_bytes()))
    else:
        caveats.append(f"no lines were timed, since py-spy said: {said.strip()}")


def slowest(speedscope: dict[str, Any]) -> list[Line]:
    """Each sample goes to its innermost line of the user's, or else of a library's."""
    frames = speedscope["shared"]["frames"]
    counts: collections.Counter[tuple[str, int, str]] = collections.Counter()
    total = 0
    for thread in speedscope["profiles"]:
        for sample in thread["samples"]:
            stack = [frames[number] for number in sample]
            origins = [origin_of(frame["file"]) for frame in stack]
            # Only the main thread has the plugin's frames. Those above them started the trainer.
            if "plugin" not in origins:
                continue
            total += 1
            called = list(zip(stack, origins, strict=True))[origins.index("plugin") :]
            users = [frame for frame, origin in called if origin == "user"]
            libraries = [frame for frame, origin in called if origin == "library"]
            for frame in (users or libraries)[-1:]:
                counts[frame["file"], frame["line"], frame["name"]] += 1
    return [
        Line(_shown(file), line, name, linecache.getline(file, line).strip(), number / total)
        for (file, line, name), number in counts.most_common(_LISTED)
        if number >= _LEAST_SHARE * total
    ]


def _shown(file: str) -> str:
    return os.path.relpath(file) if Path(file).is_relative_to(Path.cwd()) else file
