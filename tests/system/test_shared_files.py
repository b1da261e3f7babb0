"""These hold on every system, and the Windows job runs them too."""

import subprocess
import sys

import pytest

from pytest_dataloader.protocol.channel import Channel
from pytest_dataloader.system import shared_files

WRITER = """
import sys
from pytest_dataloader.protocol.channel import Channel
channel = Channel(sys.argv[1])
for number in range(2000):
    channel.emit((sys.argv[2], number, b"\\r\\n\\x1a" * 9))
"""


def test_no_event_is_lost_between_several_writers(tmp_path):
    channel = Channel(str(tmp_path))
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, tmp_path, name]) for name in "abc"]
    events = []
    while any(writer.poll() is None for writer in writers):
        events += channel.receive()
    events += channel.receive()
    channel.close()
    assert sorted(events) == [(name, n, b"\r\n\x1a" * 9) for name in "abc" for n in range(2000)]


def test_a_lock_keeps_out_a_second_holder_and_no_writer(tmp_path):
    path = tmp_path / "file"
    with open(path, "ab", buffering=0) as first, open(path, "ab", buffering=0) as second:
        shared_files.lock(first.fileno())
        with pytest.raises(BlockingIOError):
            shared_files.lock(second.fileno())
        second.write(b"line")
        shared_files.unlock(first.fileno())
        shared_files.lock(second.fileno())
    assert path.read_bytes() == b"line"
