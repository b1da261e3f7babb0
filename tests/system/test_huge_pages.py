import subprocess
import sys

import pytest

GATHERING = """
import os, psutil
from pytest_dataloader.system import huge_pages
heap = bytearray(b"x" * 2**26)
huge_pages.gather()
if not os.fork():
    before = psutil.Process().memory_full_info().uss
    heap[:: 2**21] = b"y" * 32
    print(psutil.Process().memory_full_info().uss - before, heap.count(b"x"), flush=True)
    os._exit(0)
os.wait()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux is asked for huge pages")
def test_a_write_to_a_huge_page_is_counted_by_the_small_page():
    printed = subprocess.check_output([sys.executable, "-c", GATHERING], timeout=60)
    gained, unchanged = map(int, printed.split())
    # Counted by the huge page, these 32 writes would take 64 MiB.
    assert gained < 2**23 and unchanged == 2**26 - 32
