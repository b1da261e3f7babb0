"""A reaper hears of its children's endings, and writes to no socket after it has closed it."""

import os
import signal
import sys

import pytest

from pytest_dataloader.system import processes


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no reaper")
def test_the_socket_is_woken_and_then_withdrawn():
    def in_a_fork():
        with processes.child_endings() as woken:
            if os.fork() == 0:
                os._exit(0)
            number = woken.recv(1)[0]
        return f"{number} {signal.set_wakeup_fd(-1)}"

    assert processes.ask_a_fork(in_a_fork, 60) == f"{int(signal.SIGCHLD)} -1"
