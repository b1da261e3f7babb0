"""Keeps a process, and all that it starts, from changing the user's files.

Two things work together. A *layer* takes the writes: overlay mounts where the system allows them,
and else a shadow (`shadow.py`). A *fence* denies all other writes, those of native code too: mounts
that are read-only, Landlock, or both. Each covers a gap of the other, since a folder that is
mounted later arrives writable, and Landlock lets a file's mode and times be changed.

The controller decides all this, and a script's first process calls `enter`.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import shutil
import struct
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass

import psutil

from pytest_dataloader.model import changes
from pytest_dataloader.system import hiding, processes
from pytest_dataloader.system.libc import call
from pytest_dataloader.system.shm import tmpfs

#: What an overlay says to a rename out of it, and to a change of a file with a foreign group.
BEYOND_AN_OVERLAY = re.compile("Invalid cross-device link|Value too large for defined data type")
#: These hold devices, shared memory and the state of processes, and none of the user's files.
SYSTEM_FOLDERS = ("/dev", "/proc")

# These calls have one number on every processor that torch runs on.
_MOUNT_SETATTR, _CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 442, 444, 445, 446
_AT_RECURSIVE, _READ_ONLY, _NO_NEW_PRIVILEGES = 0x8000, 0x1, 38
#: Landlock's rights to write, remove and create; to rename across folders; and to truncate.
#: Its versions 1, 2 and 3 each added one of these.
_WRITE_RIGHTS = (0x1FF2, 0x2000, 0x4000)
_PROBE_SECONDS = 30.0


def is_within(path: str, folders: Iterable[str]) -> bool:
    return any(f"{path}/".startswith(f"{folder.rstrip('/')}/") for folder in folders)


def mount_points() -> list[str]:
    return [mount.mountpoint for mount in psutil.disk_partitions(all=True)]


@changes.condition(
    "A checked script must not change the user's files.",
    test="test_a_checked_script_changes_no_file",
)
@dataclass(frozen=True)
class Confinement:
    #: A folder of ours, which holds the layer.
    scratch: str
    #: The folders whose real files may be changed.
    writable: tuple[str, ...]
    may_mount: bool
    #: The folders that get an overlay. With none, the layer is a shadow.
    overlaid: tuple[str, ...] = ()

    @property
    def layer(self) -> str:
        """A file's place in the layer is this, followed by the file's absolute path."""
        return f"{self.scratch}/layer"

    @property
    def _open_folders(self) -> tuple[str, ...]:
        # Another controller may have made a cache folder, and removed it again.
        return (*SYSTEM_FOLDERS, *filter(os.path.isdir, self.writable), self.scratch)

    def denies(self, path: str) -> bool:
        """Whether the fence denies a write to this real path."""
        if is_within(path, self._open_folders):
            return False
        above = [each for each in (*self.overlaid, *mount_points()) if is_within(path, [each])]
        return max(above, key=len, default="/") not in self.overlaid

    def enter(self) -> None:
        """This process must have one thread. There is no way back."""
        if self.denies(os.path.realpath(tempfile.gettempdir())):
            # A shadow's own path to the temporary folder may be too long for a socket.
            os.environ["TMPDIR"] = tempfile.tempdir = f"{self.layer}-temp"
            os.makedirs(tempfile.tempdir, exist_ok=True)
        if self.may_mount:
            with tmpfs.own_namespace():
                self._mount()
            # The working folder would else be the one beneath the new mounts.
            os.chdir(os.getcwd())
        if landlock_version():
            _restrict_writes_to([*self._open_folders, *self.overlaid])

    def works(self) -> bool:
        """Tries it in a fork. Which mounts are allowed depends on each folder's file system."""

        def attempt() -> str:
            self.enter()
            return "entered"

        return processes.ask_a_fork(attempt, _PROBE_SECONDS) is not None

    def _mount(self) -> None:
        mounts = psutil.disk_partitions(all=True)
        # An overlay hides the mounts beneath it, and no one can connect to a socket through it.
        hidden = [*(mount.mountpoint for mount in mounts), *_socket_files()]
        shown = {path for path in hidden if is_within(os.path.dirname(path), self.overlaid)}
        shown |= {*self.writable, self.scratch}
        # A descriptor still leads to its file after the path has been covered.
        held = {}
        for path in {*shown, *self.overlaid}:
            with contextlib.suppress(FileNotFoundError, PermissionError):
                held[path] = os.open(path, os.O_PATH)
        layer = f"/proc/self/fd/{held[self.scratch]}/layer"
        # A folder must come before what lies below it.
        for path in sorted(held, key=len):
            original = f"/proc/self/fd/{held[path]}"
            if path in self.overlaid:
                _overlay(path, original, layer + path, tempfile.mkdtemp(dir=f"{layer}-work"))
            else:
                # Other programs' sockets come and go while we look.
                with contextlib.suppress(FileNotFoundError):
                    hiding.bind(original, path)
        for descriptor in held.values():
            os.close(descriptor)
        _set_read_only("/", True, _AT_RECURSIVE)
        for folder in held.keys() & {*self.writable, self.scratch, *self.overlaid}:
            _set_read_only(folder, False)
        for mount in mounts:
            if "rw" in mount.opts.split(",") and is_within(mount.mountpoint, self._open_folders):
                # It may be covered by another, or out of this user's reach.
                with contextlib.suppress(OSError):
                    _set_read_only(mount.mountpoint, False)

    def make_folders(self, wanted: Iterable[str]) -> None:
        """Prepares the layer for the overlays, with each wanted folder that lies below one.

        A user namespace cannot bring a folder into an overlay if another user or group owns it.
        """
        os.makedirs(f"{self.layer}-work", exist_ok=True)
        for folder in wanted:
            os.makedirs(self.layer + folder, exist_ok=True)
            shutil.copymode(folder, self.layer + folder)


def _socket_files() -> list[str]:
    with open("/proc/net/unix", errors="surrogateescape") as table:
        names = (line.rstrip("\n").split(maxsplit=7)[-1] for line in table)
        return [os.path.realpath(name) for name in set(names) if name.startswith("/")]


def _overlay(folder: str, lower: str, upper: str, work: str) -> None:
    # By descriptor, since a comma or a colon in a path would end the option.
    descriptor = os.open(upper, os.O_PATH)
    # Without `volatile`, the end of each run would flush the whole disk.
    options = (
        f"lowerdir={lower},upperdir=/proc/self/fd/{descriptor},workdir={work},"
        "index=off,userxattr,volatile"
    )
    call("mount", b"overlay", os.fsencode(folder), b"overlay", 0, os.fsencode(options))
    os.close(descriptor)


def _set_read_only(path: str, is_read_only: bool, flags: int = 0) -> None:
    set_and_cleared = (_READ_ONLY, 0) if is_read_only else (0, _READ_ONLY)
    change = struct.pack("4Q", *set_and_cleared, 0, 0)
    call("syscall", _MOUNT_SETATTR, 0, os.fsencode(path), flags, change, len(change))


def landlock_version() -> int:
    """0 where this system has no Landlock, or a container's profile forbids it."""
    if sys.platform != "linux":
        return 0
    try:
        return call("syscall", _CREATE_RULESET, None, 0, 1)
    except OSError:
        return 0


def _restrict_writes_to(folders: Iterable[str]) -> None:
    rights = sum(_WRITE_RIGHTS[: landlock_version()])
    rules = call("syscall", _CREATE_RULESET, ctypes.byref(ctypes.c_uint64(rights)), 8, 0)
    for folder in folders:
        descriptor = os.open(folder, os.O_PATH)
        call("syscall", _ADD_RULE, rules, 1, struct.pack("=Qi", rights, descriptor), 0)
        os.close(descriptor)
    call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    call("syscall", _RESTRICT_SELF, rules, 0)
    os.close(rules)
