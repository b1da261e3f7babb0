"""`dl.raises` and `dl.finds` must fail whenever they should."""

import loaders
import pytest
from loaders import Numbers
from torch.utils.data import DataLoader

from pytest_dataloader import LoaderFailure, UsageError

pytestmark = pytest.mark.dataloader(start="main,fork")
BROKEN = Numbers(at=2, fault=loaders.missing)


class Replacing(DataLoader):
    def __iter__(self):
        try:
            yield from super().__iter__()
        except OSError:
            raise RuntimeError("tidy") from None


class Chaining(DataLoader):
    def __iter__(self):
        try:
            yield from super().__iter__()
        except OSError as error:
            raise RuntimeError("tidy") from error


class Coded(Exception):
    def __init__(self, code, text):
        super().__init__(f"{code}: {text}")


def coded():
    raise Coded(409, "conflict")


def fails(words):
    return pytest.raises(pytest.fail.Exception, match=words)


@pytest.mark.parametrize("source", [BROKEN, Chaining(BROKEN)])
def test_raises_holds(dl, source):
    with dl.raises(OSError, match="no such", index=2, origin="missing") as caught:
        dl.check(source)
    assert caught.finding.code == "dataset-error"


def test_raises_sees_through_torchs_runtime_error(dl):
    with dl.raises(Coded, match="409") as caught:
        dl.run(Numbers(at=0, fault=coded))
    assert caught.finding.surfaced_as.startswith(
        "Coded" if dl.cell.id == "main" else "RuntimeError"
    )


@pytest.mark.parametrize(
    ("kind", "conditions", "words"),
    [
        (KeyError, {}, "loading raised FileNotFoundError"),
        (OSError, {"match": "other"}, "does not match 'other'"),
        (OSError, {"index": 0}, r"at \[2\], not at index 0"),
        (OSError, {"origin": "decode"}, "decode is not in its traceback"),
    ],
)
def test_raises_fails_on_the_wrong_error(dl, kind, conditions, words):
    with fails(words), dl.raises(kind, **conditions):
        dl.check(BROKEN)


@pytest.mark.dataloader(start="fork", stall=1)
@pytest.mark.parametrize(
    ("source", "words"),
    [
        (Replacing(BROKEN), "saw a replacement, RuntimeError: tidy"),
        (Numbers(at=0, fault=loaders.sleep), "saw a hang"),
        (Numbers(at=0, fault=loaders.segfault), "worker-crash"),
    ],
    ids=["replaced", "hang", "crash"],
)
def test_raises_says_what_the_loop_saw(dl, source, words):
    with fails(words), dl.raises(OSError):
        dl.check(source)


@pytest.mark.parametrize(
    ("code", "match", "words"),
    [("hang", None, "the finding is dataset-error"), ("dataset-error", "dataset[2]", "re.escape")],
)
def test_finds_fails_on_the_wrong_finding(dl, code, match, words):
    with fails(words), dl.finds(code, match=match):
        dl.check(BROKEN)


def test_both_fail_when_nothing_goes_wrong(dl):
    for expectation in (dl.raises(OSError), dl.finds("dataset-error")):
        with fails("nothing went wrong"), expectation:
            dl.check(Numbers())
    with fails("ran no loader"), dl.finds("hang"):
        pass


@pytest.mark.parametrize("method", ["check", "run"])
def test_both_fail_in_the_wrong_cell(dl, method):
    for expectation in (
        dl.raises(OSError, only="spawn"),
        dl.finds("dataset-error", only=["spawn"]),
    ):
        with pytest.raises(LoaderFailure), expectation:
            getattr(dl, method)(BROKEN)


def test_bad_expectations_are_refused(dl):
    for make in (
        lambda: dl.finds("hung"),
        lambda: dl.finds("hang", only="spwan"),
        lambda: dl.finds("hang", match="("),
        lambda: dl.raises("KeyError"),
    ):
        with pytest.raises(UsageError):
            make()
