"""Runs a command with fewer rights: python restricted.py SYSTEM COMMAND...

Each system is imitated in namespaces of the command's own, so nothing else is affected.
"""

import ctypes
import os
import struct
import sys

NEW_MOUNTS, NEW_USERS = 0x20000, 0x10000000
libc = ctypes.CDLL(None, use_errno=True)


def become(user):
    """In a new user namespace. Any user but root loses all capabilities at `exec`."""
    outer_user, outer_group = os.geteuid(), os.getegid()
    assert libc.unshare(NEW_USERS | NEW_MOUNTS) == 0, os.strerror(ctypes.get_errno())
    for name, text in [
        ("setgroups", "deny"),
        ("uid_map", f"{user} {outer_user} 1"),
        ("gid_map", f"{user} {outer_group} 1"),
    ]:
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)


def forbid_mounts():
    become(0)
    for kind in ("user", "mnt"):
        with open(f"/proc/sys/user/max_{kind}_namespaces", "w") as file:
            file.write("0")


def forbid_landlock():
    """A seccomp filter that answers landlock_create_ruleset with ENOSYS, as an old kernel does."""
    steps = [(0x20, 0, 0, 0), (0x15, 0, 1, 444), (0x06, 0, 0, 0x50026), (0x06, 0, 0, 0x7FFF0000)]
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    header = struct.pack("HP", len(steps), ctypes.addressof(program))
    one, none = ctypes.c_ulong(1), ctypes.c_ulong(0)
    assert libc.prctl(38, one, none, none, none) == 0
    assert libc.prctl(22, ctypes.c_ulong(2), header, none, none) == 0


SYSTEMS = {
    "root": [lambda: os.geteuid() and become(0)],
    "user": [lambda: become(1000)],
    "no-mounts": [forbid_mounts],
    "no-landlock": [forbid_landlock],
    "neither": [forbid_mounts, forbid_landlock],
}

if __name__ == "__main__":
    for restrict in SYSTEMS[sys.argv[1]]:
        restrict()
    os.execvp(sys.argv[2], sys.argv[2:])
