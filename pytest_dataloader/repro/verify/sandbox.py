"""Runs a script once, in a new interpreter under a reaper, and tells what it did.

    sandbox/            the script's TMPDIR
        log/            the module that logs its files, and the log
        run/            the script, its data folder, and where it starts when it runs apart

Apart from the project, it finds the project and the data hidden by mounts. Where nothing may be
mounted they stay in place, and the log still tells if Python reached for them.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_dataloader.protocol.command import Command, Mounts
from pytest_dataloader.protocol.drafts import DATA_LIMIT
from pytest_dataloader.repro.data import copies, places
from pytest_dataloader.repro.data.needs import Needs
from pytest_dataloader.repro.data.places import Place
from pytest_dataloader.repro.verify.accesses import Accesses, accesses_in
from pytest_dataloader.repro.verify.output import Ending, ending_of
from pytest_dataloader.runner.caller import Caller
from pytest_dataloader.runner.folders import temporary_folder
from pytest_dataloader.runner.launchers.command import FILE_LOGGER, run_command
from pytest_dataloader.system.file_events import FileEvents

#: This leaves a slow machine time to start workers and to wait out a script's own timeout.
_SECONDS = 150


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


@dataclass(frozen=True)
class Sandbox:
    signs: Sequence[str]
    caller: Caller
    may_mount: bool

    def in_project(
        self, source: str, args: Sequence[str], path: Sequence[str], named: Sequence[Place] = ()
    ) -> Run:
        """Runs it as its author would, with `path` as its PYTHONPATH and all in reach."""
        here = os.getcwd()
        with temporary_folder() as root:
            command = self._command(root, source, args, path, here, Mounts())
            ending, opened = self._run(command, places.folders_around(named))
            accesses = accesses_in(Path(root, "log", "log"), root, here)
        natively = [path for path in opened if not path.endswith((".py", ".pyc"))]
        read = [*accesses.read, *(path for path in natively if path not in accesses.written)]
        files = _users_files([places.as_named(path, named) for path in read], named)
        listed = [places.as_named(path, named) for path in _users_folders(accesses, named)]
        relative = accesses.read | accesses.listed
        return Run(ending, files, listed, any(map(relative.get, [*files, *listed])))

    def apart(self, source: str, args: Sequence[str], needs: Needs) -> Run:
        """Runs it as a stranger would, who has only the script and its data folder."""
        with temporary_folder() as root:
            start = Path(root, "run")
            data = start / needs.folder_name
            # A large dataset is linked, and those of its files stay within reach.
            is_linked = needs.size > DATA_LIMIT
            (copies.link if is_linked else copies.copy)(needs.contents, data)
            linked = list(needs.contents.values()) if is_linked else []
            hidden = [os.getcwd(), *(place.path for place in needs.places), *needs.files]
            mounts = Mounts(tuple(hidden), (root, *linked, *places.ambient(), *_search_paths()))
            command = self._command(root, source, args, (), str(start), mounts)
            watched = {str((data / name).parent) for name in needs.contents}
            ending, opened = self._run(command, watched)
            accesses = accesses_in(Path(root, "log", "log"), root, needs.working_folder)
        originals = {str(data / name): path for name, path in needs.contents.items()}
        files = [originals[path] for path in opened if originals.get(path) in needs.files]
        # A link is not watched, and some systems cannot watch at all.
        files = files or list(needs.files)
        listed = _users_folders(accesses, needs.places)
        return Run(ending, files, listed, lacked=_lacked(accesses, needs))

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
        shutil.copy(FILE_LOGGER, log)
        python_path = os.pathsep.join([str(log), *path, *places.library_path()])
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


def _users_files(paths: Iterable[str], named: Sequence[Place]) -> list[str]:
    unique = dict.fromkeys(paths)
    return [path for path in unique if os.path.isfile(path) and places.is_users(path, named)]


def _users_folders(accesses: Accesses, named: Sequence[Place]) -> list[str]:
    """Libraries list the folders of the import path, so a listing counts only near the data."""
    return [
        path
        for path, is_local in accesses.listed.items()
        if os.path.isdir(path) and (is_local or places.is_near(path, named))
    ]


def _lacked(accesses: Accesses, needs: Needs) -> list[str]:
    supplied = {path for path in needs.files if accesses.read.get(path)}
    wanted = [path for path in accesses.read if path not in supplied]
    return _users_files([*wanted, *accesses.imported], needs.places)
