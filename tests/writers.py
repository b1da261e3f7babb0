"""Datasets whose reads move bytes, or only seem to, and leave files open."""

import contextlib
import ctypes
import functools
import logging
import os
import socket
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

from torch.utils.data import Dataset, get_worker_info

#: A transfer takes `PIECES` times `PAUSE` seconds, which is well over the tests' stall.
PIECES, PAUSE = 20, 0.1
NEVER = 600


class Reads(Dataset):
    """Calls `read(folder)` for sample 1, and `before(folder)` for sample 0."""

    def __init__(self, folder, read, before=None, length=4):
        self.folder, self.read, self.before, self.length = Path(folder), read, before, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index == 0 and self.before:
            self.kept = self.before(self.folder)
        if index == 1:
            self.read(self.folder)
        return index


def slowly(pieces=PIECES):
    for _ in range(pieces):
        yield b"x"
        time.sleep(PAUSE)


def fill(folder, pieces=PIECES):
    if not (folder / "clip.bin").exists():
        with open(folder / "clip.bin", "wb", buffering=0) as file:
            file.writelines(slowly(pieces))


def fill_for_ever(folder):
    fill(folder, pieces=int(NEVER / PAUSE))


def fill_under_a_lock(folder):
    import fcntl

    with open(folder / "clip.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        fill(folder)


def stick(folder):
    with open(folder / "clip.bin", "xb", buffering=0) as file:
        file.write(b"half")
        time.sleep(NEVER)


def stick_natively(folder):
    ctypes.CDLL(None).creat(os.fsencode(folder / "clip.bin"), 0o644)
    time.sleep(NEVER)


def stick_in_a_command(folder):
    subprocess.run(f"(printf half; sleep {NEVER}) > clip.bin", shell=True, cwd=folder)


def open_a_shard(folder):
    return open(folder / "shard.bin", "wb")


def open_a_shard_natively(folder):
    return ctypes.CDLL(None).creat(os.fsencode(folder / "shard.bin"), 0o644)


#: What `stick_among_other_files` has open, and must keep its name.
KEPT = ["old.bin", "rows", "rows-wal", "rows-shm", "data.mdb", "clip.lock", "notes", "train.log"]


def stick_among_other_files(folder):
    database = sqlite3.connect(folder / "rows")
    database.executescript("pragma journal_mode=wal; create table t(a); insert into t values (7)")
    with contextlib.ExitStack() as stack:
        for name in ("old.bin", "data.mdb", "clip.lock", "train.log"):
            stack.enter_context(open(folder / name, "w"))
        stack.enter_context(open(folder / "notes", "a"))
        stick(folder)


def _stick_in_a_worker(folder):
    if get_worker_info():
        stick(folder)


def _once_it_sticks(fails, folder):
    if get_worker_info():
        while not (folder / "clip.bin").exists():
            time.sleep(0.01)
        fails()


def sticks_while_a_peer(fails, folder):
    """A dataset whose worker 1 is writing when worker 0 calls `fails`."""
    return Reads(folder, _stick_in_a_worker, functools.partial(_once_it_sticks, fails))


def read_slowly(folder):
    with open(sys.executable, "rb", buffering=0) as file:
        for _ in slowly():
            file.read(1)


def convert_in_a_command(folder):
    script = f"for i in $(seq {PIECES}); do printf x; sleep {PAUSE}; done > clip.bin"
    subprocess.run(script, shell=True, cwd=folder, check=True)


def resume(folder):
    with open(folder / "clip.bin.part", "ab", buffering=0) as file:
        file.writelines(slowly())


def _connect_to(serve):
    server = socket.create_server(("127.0.0.1", 0))
    client = socket.create_connection(server.getsockname())
    # The server's end lies in a process that is no descendant, as a real one does.
    if (pid := os.fork()) == 0:
        if os.fork() == 0:
            client.close()
            with contextlib.suppress(OSError):
                serve(server.accept()[0])
        os._exit(0)
    os.waitpid(pid, 0)
    server.close()
    return client


def download(folder):
    with _connect_to(lambda peer: list(map(peer.send, slowly()))) as client:
        while client.recv(1):
            pass


def poll_a_server(folder):
    def answer(peer):
        while peer.recv(1):
            time.sleep(PAUSE)
            peer.send(b"not yet")

    with _connect_to(answer) as client:
        while client.send(b"?") and client.recv(16):
            time.sleep(PAUSE)


def poll_a_file(folder):
    while True:
        Path(__file__).read_bytes()
        (folder / "heartbeat").write_text("alive")


def retry_and_log(folder):
    logger = logging.Logger("retries")
    logger.addHandler(logging.FileHandler(folder / "retries.txt"))
    logger.addHandler(logging.FileHandler(folder / "debug.log", "w"))
    while True:
        print("trying again", flush=True)
        logger.error("trying again")
        time.sleep(0.02)
