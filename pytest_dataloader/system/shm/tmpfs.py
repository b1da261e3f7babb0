"""A private tmpfs on /dev/shm, in a mount namespace that only the run's processes are in."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import stat
import sys
import warnings
from collections.abc import Iterator

from pytest_dataloader.model import changes
from pytest_dataloader.system.libc import call

SHM = "/dev/shm"

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_NOSUID_NODEV, _BIND, _RECURSIVE, _SLAVE = 0x6, 0x1000, 0x4000, 0x80000
#: Stands for no limit: a tmpfs of size 0 is unlimited, but then counts no blocks.
_HUGE = 2**46
_HOW_TO_ALLOW = (
    "a real mount needs CAP_SYS_ADMIN or unprivileged user namespaces "
    "(Docker: --cap-add SYS_ADMIN --security-opt apparmor=unconfined; "
    "Ubuntu 24.04: sysctl kernel.apparmor_restrict_unprivileged_userns=0)"
)


class Meter:
    def used(self) -> int:
        usage = os.statvfs(SHM)
        return (usage.f_blocks - usage.f_bfree) * usage.f_frsize


@changes.condition(
    "`shm` is the size of /dev/shm. The host's entries and its later mounts stay reachable.",
    test="test_the_hosts_later_mounts_arrive",
)
def mount_private(limit: int | None) -> None:
    """Gives this process, which must have one thread, and its children their own /dev/shm."""
    with own_namespace():
        mount_shm(limit)


@contextlib.contextmanager
def own_namespace() -> Iterator[None]:
    """Moves this process into a mount namespace of its own. It may mount only within the block."""
    as_user = _unshare()
    # Our mounts must not spread to the host, but the host's later mounts must arrive here:
    # a cluster mounts its home and data folders at their first use.
    call("mount", None, b"/", None, _RECURSIVE | _SLAVE, None)
    yield
    if as_user:
        _drop_capabilities()


def mount_shm(limit: int | None) -> None:
    host = os.open(SHM, os.O_RDONLY | os.O_DIRECTORY)
    try:
        options = f"size={limit or _HUGE},mode=1777".encode()
        call("mount", b"tmpfs", SHM.encode(), b"tmpfs", _NOSUID_NODEV, options)
        for name in os.listdir(host):
            # Other programs' entries come and go while we look.
            with contextlib.suppress(OSError):
                _carry_over(f"/proc/self/fd/{host}/{name}", f"{SHM}/{name}")
    finally:
        os.close(host)


def _unshare() -> bool:
    """Makes the mount namespace. True if that took a user namespace."""
    try:
        call("unshare", _NEW_MOUNTS)
    except OSError:
        user, group = os.geteuid(), os.getegid()
        call("unshare", _NEW_USERS | _NEW_MOUNTS)
        maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
        for name, text in maps.items():
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
        return True
    return False


def _carry_over(old: str, new: str) -> None:
    """Keeps a host entry reachable. A symbolic link would not do: shm_open refuses them."""
    mode = os.lstat(old).st_mode
    if stat.S_ISLNK(mode):
        os.symlink(os.readlink(old), new)
        return
    if stat.S_ISDIR(mode):
        os.mkdir(new)
    else:
        os.close(os.open(new, os.O_CREAT | os.O_WRONLY))
    call("mount", os.fsencode(old), os.fsencode(new), None, _BIND | _RECURSIVE, None)


def _drop_capabilities() -> None:
    """A user namespace grants all of them, which would hide a dataset's PermissionError."""
    if os.geteuid() != 0:
        version_3 = 0x20080522
        call("capset", (ctypes.c_uint32 * 2)(version_3, 0), (ctypes.c_uint32 * 6)())


def join(pid: int) -> None:
    """Moves this process, which must have one thread, into the namespaces of another."""
    other_users = os.readlink(f"/proc/{pid}/ns/user") != os.readlink("/proc/self/ns/user")
    kinds = ["user", "mnt"] if other_users else ["mnt"]
    for descriptor in [os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY) for kind in kinds]:
        call("setns", descriptor, 0)
        os.close(descriptor)
    if other_users:
        _drop_capabilities()


@functools.cache
def obstacle() -> str | None:
    """Why a private tmpfs cannot be mounted. Some systems deny only the last step, so try all."""
    if sys.platform != "linux":
        return "only Linux has mount namespaces"
    reader, writer = os.pipe()
    with warnings.catch_warnings():
        # Python warns of a fork beside threads. This child touches no lock.
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
    if pid == 0:
        try:
            mount_private(2**20)
            os.write(writer, b"mounted")
        except OSError as error:
            os.write(writer, (error.strerror or str(error)).encode())
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        answer = pipe.read().decode()
    # There is nothing to wait for in a process that ignores SIGCHLD.
    with contextlib.suppress(ChildProcessError):
        os.waitpid(pid, 0)
    if answer == "mounted":
        return None
    return f"mounting is forbidden ({answer or 'the attempt was killed'}); {_HOW_TO_ALLOW}"
