"""Errors that a read catches and hides, and healthy code that also catches some."""

import contextlib
import os
import sys
import time

import pytest
import torch
from loaders import Numbers, share
from pasting import code_in, editor_fixture, prose_of  # noqa: F401
from torch.utils.data import IterableDataset, get_worker_info

from pytest_dataloader.model.codes import COMPARED

STALL = {"stall": 1}
RETRIES = """
    class Retries:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            for attempt in itertools.count():
                try:
                    return {{0: 0, 1: 1}}[index]
                except KeyError:
                    # FIX
                    {pause}
"""


@pytest.mark.parametrize(
    ("start", "pause"),
    [
        pytest.param("main", "pass", marks=pytest.mark.slow),
        ("fork", "time.sleep(attempt // 11 * 60)"),
    ],
)
def test_a_retry_loop_names_its_error_and_the_fix_works(find, editor, start, pause):
    source = RETRIES.format(pause=pause)
    found = find("hang", editor.save(source).Retries, start, STALL, batch_size=4)
    assert "reading dataset[2], where it catches KeyError" in found.text
    assert "KeyError: 2" in found.text
    mended = editor.save(source, fix=code_in(found)[0]).Retries
    found = find("dataset-error", mended, start, STALL, batch_size=4)
    assert found.indices == [2] and "hid an error" not in found.text


class Waits(Numbers):
    def __getitem__(self, index):
        try:
            time.sleep(60 * index)
        except Exception:
            return None
        return index


@pytest.mark.slow
def test_a_wait_inside_a_try_is_only_a_wait(find):
    found = find("hang", Waits, "main", STALL, batch_size=2)
    assert "catches" not in found.text and "Find what the last frame waits for" in found.text


def decode(index):
    if index == 5:
        raise OSError("the image is truncated")
    return torch.tensor([index, index])


class GivesNone(Numbers):
    def __getitem__(self, index):
        try:
            return decode(index)
        except OSError:
            return None


class GivesUp(Numbers):
    def __getitem__(self, index):
        for _ in range(3):
            try:
                return decode(index)
            except OSError:
                pass
        raise RuntimeError("no luck in 3 tries")


class LoopsOnAFlag(Numbers):
    def __getitem__(self, index):
        sample = None
        while sample is None:
            try:
                sample = decode(index)
            except OSError:
                index += 1
        return sample


def test_a_loop_that_ends_on_a_flag_is_a_retry(run):
    (caveat,) = run(LoopsOnAFlag, "main", batch_size=4).caveats
    assert "dataset[5]: OSError: the image is truncated" in caveat


class BlankInWorkers(Numbers):
    """Its handle works only in the process that opened it."""

    def __init__(self):
        super().__init__()
        self.opened_by = os.getpid()

    def __getitem__(self, index):
        try:
            return decode(1 if os.getpid() == self.opened_by else 5) + index
        except OSError:
            return torch.zeros(2, dtype=torch.int64)


class SkipsInWorkers(IterableDataset):
    def __iter__(self):
        start, step = share()
        for index in range(start, 32, step):
            try:
                decode(index if get_worker_info() else 0)
            except OSError:
                continue
            yield index


@pytest.mark.parametrize(
    ("kind", "start", "code"),
    [
        (GivesNone, "main", "collate-error"),
        (GivesUp, "fork", "dataset-error"),
        (BlankInWorkers, "fork", "data-mismatch"),
        (SkipsInWorkers, "fork", "missing-samples"),
    ],
)
def test_it_is_named_in_the_finding_that_it_led_to(find, kind, start, code):
    evidence, _ = find(code, kind, start, batch_size=4).text.split("Fix:", 1)
    assert "OSError: the image is truncated" in evidence and "in decode" in evidence


class CallsItself(Numbers):
    def __getitem__(self, index):
        try:
            with open(f"no such folder/{index}") as file:
                return file.read()
        except OSError:
            return self[index + 1]


def test_a_read_that_calls_itself_ends_as_in_plain_torch(find):
    found = find("dataset-error", CallsItself, "main")
    assert "raised RecursionError" in found.text
    assert 0 < found.text.count("FileNotFoundError") < 4


class LoopsOnNone(Numbers):
    def read(self):
        try:
            return decode(5)
        except OSError:
            print(end="")

    def __getitem__(self, index):
        while self.read() is None:
            time.sleep(0.05)


class Suppresses(Numbers):
    def __getitem__(self, index):
        while True:
            with contextlib.suppress(OSError):
                return decode(5)
            time.sleep(0.05)


class Reconnects(IterableDataset):
    def __iter__(self):
        while True:
            try:
                yield decode(5)
            except OSError:
                time.sleep(60)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [LoopsOnNone, Suppresses, Reconnects])
def test_each_form_of_an_endless_retry_is_named(find, kind):
    assert "OSError: the image is truncated" in find("hang", kind, "fork", STALL).text


def or_the_next(read):
    def tolerant(self, index):
        try:
            return read(self, index)
        except Exception:
            return read(self, index + 1)

    return tolerant


class TakesTheNext(Numbers):
    @or_the_next
    def __getitem__(self, index):
        return decode(index)


@pytest.mark.parametrize("start", ["main", "fork"])
def test_with_no_finding_it_is_a_caveat(run, start):
    result = run(TakesTheNext, start, batch_size=4)
    (caveat,) = result.caveats
    assert result.ok and "test_hidden.py:" in caveat
    assert caveat.endswith("in the read of dataset[5]: OSError: the image is truncated")


def test_ignoring_the_comparisons_turns_it_off(run):
    assert run(TakesTheNext, "main", {"ignore": COMPARED}).caveats == []


class MissesItsCache(Numbers):
    def __getitem__(self, index):
        try:
            return os.stat(f"no such cache/{index}").st_size
        except FileNotFoundError:
            return index


class TriesItsCacheFirst(Numbers):
    def __getitem__(self, index):
        with contextlib.suppress(KeyError):
            return vars(self)[index]
        sample = {}
        for key in ("boxes", "masks"):
            with contextlib.suppress(AttributeError):
                sample[key] = getattr(self, key)
        try:
            return index, sample
        except Exception:
            return None


class ReadsToTheEnd(IterableDataset):
    def __iter__(self):
        rows = iter(range(8))
        while True:
            try:
                yield next(rows)
            except StopIteration:
                return


class NeverNeedsItsHandler(Numbers):
    def __getitem__(self, index):
        try:
            return sys.gettrace() is None
        except Exception:
            return None


@pytest.mark.parametrize(
    "kind", [MissesItsCache, TriesItsCacheFirst, ReadsToTheEnd, NeverNeedsItsHandler]
)
def test_an_error_that_is_no_failed_read_is_nothing(run, kind):
    result = run(kind, "main", batch_size=4)
    assert (result.findings, result.caveats) == ([], [])


def test_the_cells_own_run_is_not_traced(run):
    result = run(NeverNeedsItsHandler, "fork", step=bool)
    assert set(result.steps) == {sys.gettrace() is None}
