"""Errors that a read catches and hides, and healthy code that also catches some."""

import contextlib
import os
import sys
import time

import hiding
import pytest
import torch
from loaders import Numbers, share
from pasting import code_in, editor_fixture, prose_of  # noqa: F401
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from pytest_dataloader import scan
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
        (SkipsInWorkers, "fork", "missing-samples"),
    ],
)
def test_it_is_named_in_the_finding_that_it_led_to(find, kind, start, code):
    evidence = find(code, kind, start, batch_size=4).text.partition("Fix:")[0]
    assert "OSError: the image is truncated" in evidence and "in decode" in evidence


def test_a_cell_fails_where_most_reads_hide_an_error(find, run):
    found = find("hidden-error", BlankInWorkers, "fork", batch_size=4)
    assert found.headline.startswith("8 of 8 reads hid an error")
    assert "dataset[0] gave a stand-in" in found.evidence[0] and "in decode" in found.text
    assert (found.indices, found.without_workers) == ([0], False)
    assert run(BlankInWorkers, "main", batch_size=4).findings == []
    assert find("hidden-error", hiding.Skips(range(9)), "fork").without_workers
    half = run(hiding.BlankImage(range(6)), "main")
    assert half.ok and "6 of 12 reads" in half.caveats[0]


def test_the_records_in_a_streams_own_batches_all_count(run):
    result = run(
        hiding.SkipsAndPacks([1, 2, 3]), "main", {"ignore": "length-mismatch"}, batch_size=None
    )
    assert result.ok and "3 of 12 reads" in result.caveats[0]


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
    assert caveat.startswith("hidden-error: 1 of 8 reads hid an error")
    assert caveat.endswith("dataset[5] gave another record after OSError: the image is truncated")


def test_ignoring_the_comparisons_turns_it_off(run):
    assert run(TakesTheNext, "main", {"ignore": COMPARED}).caveats == []


class NeverNeedsItsHandler(Numbers):
    def __getitem__(self, index):
        try:
            return sys.gettrace() is None
        except Exception:
            return None


def each_dataset(kinds, bad):
    return {kind.__name__: DataLoader(kind(bad)) for kind in kinds}


def test_a_scan_lists_the_lost_records_of_every_shape():
    result = scan(each_dataset(hiding.LOSING, [0, 5, 6, 11]), workers=1)
    listed = {kind.__name__: [] for kind in hiding.LOSING}
    for each in result.bad:
        assert (each.code, each.cause) == ("hidden-error", f"OSError: {each.index} is truncated")
        listed[each.loader].append(each.index)
    assert listed == {name: [0, 5, 6, 11] for name in listed}
    assert (result.read, result.complete) == (12 * len(listed), True)


def test_an_error_that_loses_no_record_is_nothing(run):
    assert scan(each_dataset(hiding.HEALTHY, range(12)), workers=1, ignore="odd-sample").bad == []
    result = run(hiding.RetriesTheSame(range(12)), "main", batch_size=4)
    assert (result.findings, result.caveats) == ([], [])


@pytest.mark.parametrize("kind", [hiding.NextWithRetries, hiding.Skips])
def test_a_scan_resumes_and_can_ignore_them(kind, tmp_path):
    scan(kind([2, 7]), limit=5, journal=tmp_path / "j")
    assert [each.index for each in scan(kind([2, 7]), journal=tmp_path / "j").bad] == [2, 7]
    assert scan(kind([2, 7]), ignore="hidden-error").ok


class Photos(Numbers):
    def __init__(self, folder):
        super().__init__(12)
        self.paths = [str(folder / f"{number}.png") for number in range(12)]

    def __getitem__(self, index):
        try:
            image = Image.open(self.paths[index]).convert("L")
        except Exception:
            return self[index + 1]
        return image.getpixel((0, 0))


def test_a_scan_names_the_bad_file_and_not_the_one_that_replaced_it(tmp_path):
    photos = Photos(tmp_path)
    for path in photos.paths:
        Image.new("L", (2, 2)).save(path)
    os.truncate(photos.paths[3], 20)
    os.remove(photos.paths[4])
    result = scan(photos)
    assert [each.files for each in result.bad] == [[photos.paths[3]], [photos.paths[4]]]
    assert result.files == photos.paths[3:5]


class Asserts(Numbers):
    """pytest has rewritten this method, so it cannot be compiled again from its source."""

    def __getitem__(self, index):
        try:
            assert index != 5
        except AssertionError:
            return None
        return index


def test_a_scan_traces_only_a_read_that_has_raised():
    tracer = sys.gettrace()
    result = scan(hiding.TellsItsTracer([5]), each_sample=lambda seen: seen == repr(type(tracer)))
    assert [(each.index, each.code) for each in result.bad] == [(5, "hidden-error")]
    assert [each.index for each in scan(Asserts()).bad] == [5]


def test_the_cells_own_run_is_not_traced(run):
    result = run(NeverNeedsItsHandler, "fork", step=bool)
    assert set(result.steps) == {sys.gettrace() is None}


class FallsBack(Numbers):
    def __getitem__(self, index):
        try:
            row: int = {}[index]
        except Exception:
            row: int = abs(index)
        return row


def test_a_fallback_with_an_annotation_is_no_stand_in(run):
    result = run(FallsBack(), "main")
    assert result.ok and result.caveats == []
