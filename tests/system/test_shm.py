"""Real mounts and the emulated backend, which must agree."""

import os
import subprocess
import sys
from pathlib import Path

import loaders
import pytest
import torch
from loaders import MIB, Blocks

import pytest_dataloader


def limited(size, backend):
    return {"shm": size, "shm_backend": backend}


def use_file_system(worker_id):
    torch.multiprocessing.set_sharing_strategy("file_system")


@pytest.mark.parametrize("start", ["fork", "spawn"])
@pytest.mark.parametrize(
    "options", [{}, {"collate_fn": loaders.stack}, {"worker_init_fn": use_file_system}]
)
def test_the_limit_falls_at_the_peak(run, find, backend, start, options):
    options = {"batch_size": 2, "num_workers": 2, "prefetch_factor": 2, **options}
    result = run(Blocks(), start, limited("13M", backend), **options)
    assert result.ok and result.shm.backend == backend
    assert result.shm.peak == pytest.approx(12 * MIB, abs=128 * 1024)
    found = find("shm-exhausted", Blocks(), start, limited("11M", backend), **options)
    assert "needs about 12" in found.text and "num_workers=2, prefetch_factor=1" in found.text


def test_the_peak_is_a_slow_steps_with_no_limit_too(run, backend):
    result = run(Blocks(), settings={"shm_backend": backend}, num_workers=3)
    assert result.shm.peak == pytest.approx(8 * MIB, abs=128 * 1024)


def test_a_dataset_tensor_under_spawn(run, find, backend):
    dataset = loaders.Numbers()
    dataset.table = torch.zeros(8 * MIB, dtype=torch.uint8)
    assert run(dataset, "fork", limited("4M", backend)).ok
    found = find("shm-exhausted", dataset, "spawn", limited("4M", backend))
    assert found.culprits == ["dataset.table"]


def outsized():
    return torch.zeros(4 * MIB)


def excerpt():
    return torch.zeros(4 * MIB)[:4]


def test_an_outsized_sample_and_a_view(find, backend):
    settings = limited("8M", backend)
    dataset = loaders.Numbers(at=5, fault=outsized)
    assert find(
        "shm-exhausted", dataset, settings=settings, batch_size=4, collate_fn=list
    ).indices == [5]
    dataset = loaders.Numbers(at=5, fault=excerpt)
    assert "is a view" in find("shm-exhausted", dataset, settings=settings, batch_size=None).text


def test_no_room_even_for_semaphores(find, backend):
    assert (
        "/dev/shm has 8 KiB"
        in find("shm-exhausted", range(4), settings=limited("8k", backend)).text
    )


def test_ranks_share_the_limit(run, find):
    assert run(Blocks(), settings={"shm": "14M", "ranks": 2}).ok
    assert (
        "each of 3 ranks"
        in find("shm-exhausted", Blocks(), settings={"shm": "14M", "ranks": 3}).text
    )


def test_an_estimate_is_labelled(run, find):
    result = run(Blocks(), settings=limited("7M", "estimated"))
    assert result.ok and "estimated" in result.caveats[0]
    assert "worked out" in find("shm-exhausted", Blocks(), settings=limited("6M", "estimated")).text


def test_the_mount_is_real_and_private(run, can_mount):
    def size(_):
        usage = os.statvfs("/dev/shm")
        return usage.f_blocks * usage.f_frsize

    before = size(None)
    assert run(range(1), settings=limited("3M", "tmpfs"), step=size).steps == [3 * MIB]
    assert size(None) == before


#: Drops every capability, and with `deny` also forbids user namespaces. It runs in namespaces of
#: its own, so that neither the mount nor the limit touches the host.
CONFINE = """
import ctypes, os, sys
from pytest_dataloader.system import libc
from pytest_dataloader.system.shm import tmpfs
libc.call("unshare", 0x10000000 | 0x20000)
for name, text in ("setgroups", "deny"), ("uid_map", sys.argv[2]), ("gid_map", sys.argv[3]):
    with open(f"/proc/self/{name}", "w") as file:
        file.write(text)
libc.call("mount", b"tmpfs", b"/dev/shm", b"tmpfs", 0, b"size=64m")
if sys.argv[1] == "deny":
    with open("/proc/sys/user/max_user_namespaces", "w") as file:
        file.write("0")
os.execv(sys.executable, [sys.executable, "-m", "pytest", "--dl-shm=256M"])
"""


@pytest.mark.slow
@pytest.mark.parametrize(("namespaces", "expected"), [("allow", "tmpfs"), ("deny", "emulated")])
def test_as_an_ordinary_user_with_a_64m_dev_shm(project, can_mount, namespaces, expected):
    keys = "json = runs.json", "start = main,fork,spawn", "spawn = warm", "epochs = 1"
    project.write("[pytest]\n" + "".join(f"dl_{key}\n" for key in keys), "pytest.ini")
    project.tests("""
        def test_user():
            assert os.getuid() == 1000 and os.statvfs("/dev/shm").f_blocks == 64 * 256

        @pytest.mark.parametrize("workers", [2, 4])
        def test_images(dl, workers):
            dl.check(Blocks(3 * 224 * 224 * 4, 64 * 11), batch_size=64, num_workers=workers)
    """)
    maps = f"1000 {os.getuid()} 1", f"1000 {os.getgid()} 1"
    command = [sys.executable, "-c", CONFINE, namespaces, *maps]
    output = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "2 failed, 5 passed" in output.stdout, output.stdout + output.stderr
    assert ("mounting is forbidden" in output.stdout) == (namespaces == "deny")
    runs = [run for run in project.runs if run["cell"]["workers"]]
    assert {run["shm"]["backend"] for run in runs} == {expected}
    for run in runs:
        if run["cell"]["workers"] == 2:
            assert not run["findings"] and round(run["shm"]["peak"] / MIB) == 221
        else:
            assert "needs about 367." in run["findings"][0]["text"]


def test_the_hosts_entries_stay_reachable(run, can_mount):
    path = Path(f"/dev/shm/loader-test-{os.getpid()}")
    path.write_text("kept")
    try:
        assert run(range(1), settings={"shm": "1M"}, step=lambda _: path.read_text()).steps == [
            "kept"
        ]
    finally:
        path.unlink()


def test_a_setting_fits_only_if_every_batch_may_be_the_largest():
    batches = [torch.zeros(MIB * size, dtype=torch.uint8).numpy() for size in (1, 1, 1, 4, 1, 1)]
    sizing = pytest_dataloader.size(
        batches, {"num_workers": 1}, start="fork", shm="10M", workers=1, prefetch=1
    )
    row = sizing.options[1]
    assert sizing.minimum < 10 * MIB and not row.fits and sizing.best is None
    # One batch is prefetched, the loop holds two, and a second epoch's worker keeps one.
    assert round(row.shm / MIB) == 4 * 4


def test_size_is_confirmed_and_tight(run, backend):
    sizing = pytest_dataloader.size(
        Blocks(), {"batch_size": 2}, start="fork", shm_backend=backend, epochs=1
    )
    assert sizing.confirmed and sizing.in_flight == 6
    assert run(Blocks(), settings=limited(sizing.minimum, backend), batch_size=2).ok
    assert not run(Blocks(), settings=limited(sizing.minimum * 95 // 100, backend), batch_size=2).ok
    assert sizing.recommended >= sizing.minimum + sizing.largest_batch
