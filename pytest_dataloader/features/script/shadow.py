"""A shadow of the file system: a layer for a script's writes that needs no mount.

The shadow mirrors `/`. Each entry in it is a symbolic link to the real one, but for the chosen
folders, which are made again with their small files copied. A write to a copy or to a new file
stays in the shadow. A write through a link reaches the fence, which denies it.

The controller builds the shadow for each run, and the script's first process moves into it.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import stat
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from pytest_dataloader.features.script.confinement import SYSTEM_FOLDERS, Confinement, is_within
from pytest_dataloader.model.origins import origin_of
from pytest_dataloader.model.units import MIB
from pytest_dataloader.system.files import entries_below

#: A larger file is linked, and so is any file once this many bytes have been copied.
_LARGEST_COPY, _MOST_COPIED = MIB, 32 * MIB
#: A subfolder with more entries is linked as a whole: at first, and when the script needs it.
_FEW_ENTRIES, _MANY_ENTRIES = 500, 100_000


@dataclass
class Shadow:
    confinement: Confinement
    #: The folders whose files and subfolders are made again.
    mirrored: Collection[str]
    #: The folders that take new entries, and the files that are copied whatever their size.
    opened: Collection[str]
    #: `os.walk` and `rglob` do not follow a link, so a script may need large subfolders too.
    is_thorough: bool
    #: Whether a subfolder was linked that a thorough shadow would make again.
    has_linked_data: bool = field(default=False, init=False)
    _copied: int = field(default=0, init=False)

    def build(self) -> None:
        self._make_again("/", whole=False)

    def _make_again(self, folder: str, whole: bool) -> None:
        """With `whole`, no subfolder is linked."""
        layer = self.confinement.layer
        os.mkdir(layer + folder)
        is_mirrored = whole or folder in self.mirrored
        ways_down = self._ways_down(folder)
        for path in {*_paths_in(folder), *ways_down}:
            # Other programs' files come and go while we look, and some cannot be read.
            with contextlib.suppress(FileNotFoundError, PermissionError):
                found = os.lstat(path)
                if stat.S_ISLNK(found.st_mode):
                    target = os.readlink(path)
                    os.symlink(layer + target if os.path.isabs(target) else target, layer + path)
                elif stat.S_ISDIR(found.st_mode) and not self._must_be_real(path):
                    is_needed = path in ways_down
                    is_whole = whole or (is_mirrored and self._is_small(path, is_needed))
                    if is_whole or is_needed:
                        self._make_again(path, is_whole and path not in self.mirrored)
                elif stat.S_ISREG(found.st_mode):
                    if path in self.opened or (is_mirrored and self._may_copy(path, found)):
                        shutil.copy2(path, layer + path)
            if not os.path.lexists(layer + path):
                os.symlink(path, layer + path)

    def _ways_down(self, folder: str) -> set[str]:
        """The folder's entries that are, or lead to, a chosen path."""
        below = (each for each in (*self.mirrored, *self.opened) if is_within(each, [folder]))
        steps = (os.path.relpath(each, folder).partition("/")[0] for each in below)
        return {os.path.join(folder, step) for step in steps if step != os.curdir}

    def _must_be_real(self, folder: str) -> bool:
        own = (*self.confinement.writable, self.confinement.scratch)
        return is_within(folder, (*SYSTEM_FOLDERS, "/sys", *own))

    def _is_small(self, folder: str, is_needed: bool) -> bool:
        is_environment = os.path.exists(os.path.join(folder, "pyvenv.cfg"))
        if not is_needed and (is_environment or os.path.basename(folder).startswith(".")):
            return False
        most = _MANY_ENTRIES if self.is_thorough or is_needed else _FEW_ENTRIES
        if next(itertools.islice(entries_below(folder), most, None), None) is None:
            return True
        self.has_linked_data |= most == _FEW_ENTRIES
        return False

    def _may_copy(self, path: str, found: os.stat_result) -> bool:
        # A module that is a link would find the real project with `Path(__file__).resolve()`.
        if path.endswith(".py"):
            return True
        if found.st_size > _LARGEST_COPY or self._copied > _MOST_COPIED:
            return False
        self._copied += found.st_size
        return True


def _paths_in(folder: str) -> Iterator[str]:
    # A folder above the user's own may be one that they can enter and cannot list.
    with contextlib.suppress(PermissionError):
        yield from (os.path.join(folder, name) for name in os.listdir(folder))


def moved(word: str, layer: str) -> str:
    """An absolute path, or `NAME=PATH`, as the shadow has it. Any other word stays as it is."""
    name, equals, path = ("", "", word) if word.startswith("/") else word.partition("=")
    # A word such as `/train` may be a key in a file, and names nothing on this machine.
    is_path = path.startswith("/") and path != "/" and os.path.exists("/" + path.split("/")[1])
    if is_path and is_within(os.path.realpath(layer + path), [layer]):
        return name + equals + layer + path
    return word


def move_into(layer: str) -> None:
    """Leads this process's folder, variables and own modules to the shadow."""

    def moved_if_own(folder: str) -> str:
        return moved(folder, layer) if origin_of(folder + os.sep) == "user" else folder

    os.chdir(layer + os.getcwd())
    sys.path[:] = map(moved_if_own, sys.path)
    for name, value in os.environ.items():
        if name == "PYTHONPATH":
            os.environ[name] = os.pathsep.join(map(moved_if_own, value.split(os.pathsep)))
        elif os.pathsep not in value and not is_within(value, [os.path.dirname(layer)]):
            os.environ[name] = moved(value, layer)
