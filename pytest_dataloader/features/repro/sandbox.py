"""Runs a script once, in a new interpreter under a reaper, and tells what it did.

    sandbox/            the script's TMPDIR
        log/            the module that logs its files, and the log
        run/            the script, its data folder, and where it starts when it runs apart

Apart from the project, it finds the project and the data hidden by mounts. Where nothing may be
mounted they stay in place, and the log still tells if Python reached for them.
"""

from __future__ import annotations

import contextlib
import importlib.util
import mmap
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pytest_dataloader.features.repro import data_files, data_paths
from pytest_dataloader.features.repro.child.logger import sitecustomize
from pytest_dataloader.features.repro.data_files import Needs
from pytest_dataloader.features.repro.data_paths import DataPath, is_within
from pytest_dataloader.features.repro.messages import DATA_LIMIT
from pytest_dataloader.features.repro.proofs.loud import NO_GPU
from pytest_dataloader.model.origins import from_here
from pytest_dataloader.protocol.command import Command, Mounts
from pytest_dataloader.runner.caller import Caller
from pytest_dataloader.runner.folders import temporary_folder
from pytest_dataloader.runner.launchers.command import run_command
from pytest_dataloader.system.file_events import FileEvents

#: This leaves a slow machine time to start workers and to wait out a script's own timeout.
_SECONDS = 150
_LONGEST_LINE = 200
#: These errors mean that the script was written wrongly, unless one is the fault itself.
_BROKEN = re.compile(rb"^(ImportError|ModuleNotFoundError|NameError|SyntaxError): ", re.M)
_ERROR_LINE = re.compile(rb"^[\w.]{1,200}(?:Error|Exception)\b.{0,%d}" % _LONGEST_LINE, re.M)


@dataclass(frozen=True)
class Run:
    ending: Ending
    #: The user's files that it read, in that order.
    files: list[str]
    #: The user's folders that it listed.
    listed: list[str]
    #: Whether it reached one of those by a relative path.
    uses_cwd: bool = False
    #: The user's files that it reached for, and that its reader would not have.
    lacked: Sequence[str] = ()
    #: The files that it wrote, apart from its temporary ones.
    written: Sequence[str] = ()


@dataclass(frozen=True)
class Sandbox:
    signs: Sequence[str]
    caller: Caller
    may_mount: bool

    def in_project(
        self, source: str, args: Sequence[str], path: Sequence[str], named: Sequence[DataPath] = ()
    ) -> Run:
        """Runs it as its author would, with `path` as its PYTHONPATH and all in reach."""
        here = os.getcwd()
        with temporary_folder() as root:
            command = self._command(root, source, args, path, here, Mounts())
            ending, opened = self._run(command, data_paths.folders_around(named))
            accesses = accesses_in(Path(root, "log", "log"), root, here)
        natively = [path for path in opened if not path.endswith((".py", ".pyc"))]
        read = [*accesses.read, *(path for path in natively if path not in accesses.written)]
        files = _users_files([data_paths.as_named(path, named) for path in read], named)
        listed = [data_paths.as_named(path, named) for path in _users_folders(accesses, named)]
        relative = accesses.read | accesses.listed
        return Run(
            ending,
            files,
            listed,
            any(map(relative.get, [*files, *listed])),
            written=sorted(accesses.written),
        )

    def apart(self, source: str, args: Sequence[str], needs: Needs) -> Run:
        """Runs it as a stranger would, who has only the script and its data folder."""
        with temporary_folder() as root:
            start = Path(root, "run")
            data = start / needs.folder_name
            # A large dataset is linked, and those of its files stay within reach.
            is_linked = needs.size > DATA_LIMIT
            (data_files.link_files if is_linked else data_files.copy_files)(needs.contents, data)
            linked = list(needs.contents.values()) if is_linked else []
            hidden = [os.getcwd(), *(place.path for place in needs.places), *needs.files]
            mounts = Mounts(tuple(hidden), (root, *linked, *data_paths.ambient(), *_search_paths()))
            command = self._command(root, source, args, (), str(start), mounts)
            watched = {str((data / name).parent) for name in needs.contents}
            ending, opened = self._run(command, watched)
            accesses = accesses_in(Path(root, "log", "log"), root, needs.working_folder)
        originals = {str(data / name): path for name, path in needs.contents.items()}
        files = [originals[path] for path in opened if originals.get(path) in needs.files]
        # A link is not watched, and some systems cannot watch at all.
        files = files or list(needs.files)
        listed = _users_folders(accesses, needs.places)
        return Run(
            ending, files, listed, lacked=_lacked(accesses, needs), written=sorted(accesses.written)
        )

    def again(
        self, source: str, args: Sequence[str], path: Sequence[str], in_project: bool
    ) -> Ending:
        """Runs a script that is already verified, and lets it find its data by itself."""
        with temporary_folder() as root:
            cwd = os.getcwd() if in_project else os.path.join(root, "run")
            ending, _ = self._run(self._command(root, source, args, path, cwd, Mounts()), ())
        return ending

    def _command(
        self,
        root: str,
        source: str,
        args: Sequence[str],
        path: Sequence[str],
        cwd: str,
        mounts: Mounts,
    ) -> Command:
        script, log = Path(root, "run", "repro.py"), Path(root, "log")
        script.parent.mkdir(exist_ok=True)
        script.write_text(source, encoding="utf-8")
        log.mkdir()
        (log / "log").touch()
        shutil.copy(sitecustomize.__file__, log)
        python_path = os.pathsep.join([str(log), *path, *data_paths.library_path()])
        return Command(
            arguments=(sys.executable, str(script), *args),
            cwd=cwd,
            environment={**os.environ, "PYTHONPATH": python_path, "TMPDIR": root},
            output=os.path.join(root, "output"),
            mounts=mounts if self.may_mount else None,
        )

    def _run(self, command: Command, watched: Iterable[str]) -> tuple[Ending, list[str]]:
        """Also returns the files that were opened in the watched folders."""
        with contextlib.closing(FileEvents(watched)) as events:

            def meanwhile() -> None:
                events.read()
                if self.caller.progress:
                    self.caller.progress("verifying")

            status = run_command(command, _SECONDS, meanwhile)
            events.read()
        return ending_of(command.output, status, self.signs), list(events.opened)


def _search_paths() -> list[str]:
    """The folders in which the system finds programs and native libraries."""
    joined = os.pathsep.join(os.environ.get(name, "") for name in ("PATH", "LD_LIBRARY_PATH"))
    return [
        each for each in joined.split(os.pathsep) if os.path.isabs(each) and each != os.getcwd()
    ]


def _users_files(paths: Iterable[str], named: Sequence[DataPath]) -> list[str]:
    unique = dict.fromkeys(paths)
    return [path for path in unique if os.path.isfile(path) and data_paths.is_users(path, named)]


def _users_folders(accesses: Accesses, named: Sequence[DataPath]) -> list[str]:
    """Libraries list the folders of the import path, so a listing counts only near the data."""
    return [
        path
        for path, is_local in accesses.listed.items()
        if os.path.isdir(path) and (is_local or data_paths.is_near(path, named))
    ]


def _lacked(accesses: Accesses, needs: Needs) -> list[str]:
    supplied = {path for path in needs.files if accesses.read.get(path)}
    wanted = [path for path in accesses.read if path not in supplied]
    return _users_files([*wanted, *accesses.imported], needs.places)


# Reads the log of the files that a script opened, which `child/logger/` writes.


@dataclass
class Accesses:
    """Paths as they are on the user's disk. A file that the script wrote first is left out."""

    #: Each file that it tried to read, and whether by a way that starts in its working folder.
    read: dict[str, bool] = field(default_factory=dict)
    listed: dict[str, bool] = field(default_factory=dict)
    imported: list[str] = field(default_factory=list)
    written: set[str] = field(default_factory=set)


def accesses_in(log: Path, sandbox: str, working_folder: str) -> Accesses:
    """Within the sandbox, the script's working folder stands for `working_folder`."""
    accesses = Accesses()
    not_data = set()
    for deed, cwd, given in _entries(log):
        path = os.path.normpath(os.path.join(cwd, given))
        is_local = not os.path.isabs(given)
        if is_within(cwd, sandbox) and (is_local or is_within(path, sandbox)):
            path = os.path.normpath(os.path.join(working_folder, from_here(path, cwd)))
            is_local = True
        elif is_within(path, sandbox):
            continue
        if deed == "listed":
            accesses.listed[path] = is_local
        elif deed == "imported":
            accesses.imported.append(_source_of(path))
            # A traceback reads the source too.
            not_data.update([path, _source_of(path)])
        elif deed == "wrote":
            accesses.written.add(path)
            not_data.add(path)
        elif path not in not_data:
            accesses.read[path] = is_local
    return accesses


def _entries(log: Path) -> Iterator[tuple[str, str, str]]:
    fields = os.fsdecode(log.read_bytes()).split("\0")
    return zip(fields[0::3], fields[1::3], fields[2::3], strict=False)


def _source_of(path: str) -> str:
    try:
        return importlib.util.source_from_cache(path)
    except ValueError:
        return path


# Reads what a script printed. That may be of any length, so it is searched where it lies.


@dataclass(frozen=True)
class Ending:
    #: None if it did not end.
    status: int | None
    #: Why this is not the fault that the signs describe.
    objection: str | None
    #: The last that names an error, if there is one.
    last_line: str
    lacked_gpu: bool


def ending_of(path: str, status: int | None, signs: Sequence[str]) -> Ending:
    with open(path, "a+b") as file:
        length = file.tell()
        # The status may be a sign too.
        file.write(f"\nstatus {status}".encode())
        file.flush()
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as output:
            last_line = _last_line(output, length) or f"status {status}"
            objection = None
            if status is None:
                objection = "it did not end"
            elif status == 0:
                objection = "it did not fail"
            elif not _shows(output, signs):
                objection = f"it failed in another way: {last_line}"
            return Ending(status, objection, last_line, _has(output, NO_GPU))


def _has(output: mmap.mmap, sign: str) -> bool:
    return bool(re.search(sign.encode(), output, re.M))


def _shows(output: mmap.mmap, signs: Sequence[str]) -> bool:
    broken = _BROKEN.search(output)
    if broken and broken[1].decode() not in signs:
        return False
    return all(_has(output, sign) for sign in signs)


def _last_line(output: mmap.mmap, length: int) -> str:
    lines = _ERROR_LINE.findall(output)
    if not lines:
        lines = output[max(0, length - _LONGEST_LINE) : length].strip().splitlines()
    return str(lines[-1][:_LONGEST_LINE].decode(errors="replace")) if lines else ""
