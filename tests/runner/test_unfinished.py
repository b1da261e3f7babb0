"""A read that moves bytes is left to finish, and one that is killed leaves no half file."""

import contextlib
import functools
import os
import signal
import sqlite3
import sys
import time

import pytest
import writers
from torch.utils.data import DataLoader
from writers import Reads

import pytest_dataloader
from pytest_dataloader.protocol import stalls

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only /proc shows open files")

STALL = 0.8
#: With no workers and a named trainer, a hang is not run again.
ONE_RUN = {"stall": STALL, "trainer": "fork"}


def scan(dataset, workers=1, stall=STALL):
    return pytest_dataloader.scan(dataset, workers=workers, stall=stall)


def assert_set_aside(folder, said):
    assert not (folder / "clip.bin").exists()
    assert (folder / "clip.bin.unfinished").exists()
    assert f"{folder / 'clip.bin'} was unfinished" in said
    assert f"is now {folder / 'clip.bin.unfinished'}" in said


@pytest.mark.parametrize(
    "read", ["fill", "read_slowly", "convert_in_a_command", "resume", "download"]
)
def test_a_scan_waits_for_a_transfer(read, tmp_path):
    found = scan(Reads(tmp_path, getattr(writers, read)))
    assert found.ok and not found.caveats


def test_a_scan_waits_for_the_transfer_behind_a_lock(tmp_path):
    class Shared(Reads):
        def __getitem__(self, index):
            self.read(self.folder)
            return index

    assert scan(Shared(tmp_path, writers.fill_under_a_lock), workers=2).ok


@pytest.mark.parametrize("start", ["main", "fork"])
def test_a_cell_waits_for_a_transfer(run, start, tmp_path):
    result = run(Reads(tmp_path, writers.fill), start, {"stall": STALL}, batch_size=2)
    assert result.ok and not result.caveats
    assert (tmp_path / "clip.bin").stat().st_size == writers.PIECES


@pytest.mark.parametrize("read", ["poll_a_server", "poll_a_file", "retry_and_log"])
def test_a_loop_is_no_transfer(read, tmp_path):
    (bad,) = scan(Reads(tmp_path, getattr(writers, read))).findings
    assert "made no progress" in bad.text


def test_relayed_output_is_no_transfer(find, tmp_path):
    found = find("hang", Reads(tmp_path, writers.retry_and_log), "main", ONE_RUN)
    assert "moves bytes" not in found.text


def test_a_transfer_has_a_bound(find, monkeypatch, tmp_path):
    monkeypatch.setattr(stalls, "TRANSFER_STALLS", 2)
    found = find("hang", Reads(tmp_path, writers.fill_for_ever), "main", ONE_RUN)
    assert "still moves bytes" in found.text
    assert not (tmp_path / "clip.bin").exists()


@pytest.mark.parametrize("read", ["stick", "stick_natively", "stick_in_a_command"])
def test_a_scan_sets_aside_only_the_file_of_the_killed_read(read, tmp_path):
    found = scan(Reads(tmp_path, getattr(writers, read), writers.open_a_shard), stall=0.3)
    assert [each.code for each in found.findings] == ["hang"]
    assert_set_aside(tmp_path, "\n".join(found.caveats))
    assert sorted(os.listdir(tmp_path)) == ["clip.bin.unfinished", "shard.bin"]
    assert len(found.caveats) == 2


def test_a_file_that_worker_init_fn_opened_stays(tmp_path):
    loader = DataLoader(
        Reads(tmp_path, writers.stick_natively),
        num_workers=1,
        worker_init_fn=lambda _: writers.open_a_shard_natively(tmp_path),
    )
    scan(loader, stall=0.3)
    assert sorted(os.listdir(tmp_path)) == ["clip.bin.unfinished", "shard.bin"]


def test_databases_locks_logs_and_older_files_stay_and_are_named(tmp_path):
    (tmp_path / "old.bin").touch()
    (tmp_path / "clip.bin.unfinished").write_text("the user's")
    said = "\n".join(scan(Reads(tmp_path, writers.stick_among_other_files)).caveats)
    aside = ["clip.bin.unfinished", "clip.bin.2.unfinished"]
    assert sorted(os.listdir(tmp_path)) == sorted(writers.KEPT + aside)
    assert [(tmp_path / name).read_text() for name in aside] == ["the user's", "half"]
    assert all(f"{tmp_path / name} was open for writing" in said for name in writers.KEPT)
    with contextlib.closing(sqlite3.connect(tmp_path / "rows")) as database:
        assert database.execute("select a from t").fetchall() == [(7,)]


def test_a_hang_leaves_no_half_file_for_the_extra_runs(run, tmp_path):
    result = run(Reads(tmp_path, writers.stick), settings={"stall": 0.5}, batch_size=2)
    # With the half file in its place, the run without workers would raise.
    assert [(each.code, each.without_workers) for each in result.findings] == [("hang", True)]
    assert_set_aside(tmp_path, "\n".join(result.caveats))
    assert len(result.caveats) == len(os.listdir(tmp_path))


def raises():
    raise ValueError("a bad record")


@pytest.mark.parametrize(
    ("start", "fails", "code"),
    [
        ("fork", raises, "dataset-error"),
        ("spawn", raises, "dataset-error"),
        ("fork", os.abort, "worker-crash"),
    ],
)
def test_a_peers_fault_leaves_no_half_file(run, start, fails, code, tmp_path):
    result = run(writers.sticks_while_a_peer(fails, tmp_path), start)
    assert [each.code for each in result.findings] == [code]
    assert_set_aside(tmp_path, "\n".join(result.caveats))


@pytest.mark.slow
def test_a_worker_that_torch_terminates_leaves_no_half_file(run, tmp_path):
    dataset = writers.sticks_while_a_peer(os.getpid, tmp_path)
    settings = {"batches": 1, "stall": 1, "confirm": True}
    result = run(dataset, settings=settings)
    assert_set_aside(tmp_path, "\n".join(result.caveats))
    # The second is the referee's.
    assert (tmp_path / "clip.bin.2.unfinished").exists()


def test_sizing_names_the_file_on_stderr(tmp_path, capsys):
    with pytest.raises(pytest_dataloader.LoaderFailure):
        pytest_dataloader.size(writers.sticks_while_a_peer(raises, tmp_path), start="fork")
    assert_set_aside(tmp_path, capsys.readouterr().err)


def interrupt(controller, folder):
    with open(folder / "clip.bin", "wb"):
        os.kill(controller, signal.SIGINT)
        time.sleep(writers.NEVER)


@pytest.mark.parametrize("command", ["run", "scan"])
def test_ctrl_c_leaves_no_half_file(command, tmp_path, capsys):
    dataset = Reads(tmp_path, functools.partial(interrupt, os.getpid()))
    with pytest.raises(KeyboardInterrupt) as raised:
        getattr(pytest_dataloader, command)(dataset, start="fork")
    caveats = raised.value.scan.caveats if command == "scan" else []
    assert_set_aside(tmp_path, capsys.readouterr().err + "\n".join(caveats))


def test_a_run_that_ends_well_names_no_file(run, tmp_path):
    dataset = Reads(tmp_path, os.listdir, writers.open_a_shard)
    result = run(dataset, persistent_workers=True)
    assert not any("shard.bin" in caveat for caveat in result.caveats)
    assert os.listdir(tmp_path) == ["shard.bin"]
