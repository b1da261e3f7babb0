import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scanned import Flawed, Texts
from torch.utils.data import Subset

from pytest_dataloader import UsageError, scan
from pytest_dataloader.protocol.coverage import Coverage
from pytest_dataloader.protocol.journal import Entry, Stretch
from pytest_dataloader.report import scans
from pytest_dataloader.scanning import journal_files
from pytest_dataloader.scanning.run import merge

STORED = Path(__file__).parents[1] / "stored"
DATA = Flawed(120, {0: "error", 17: "grey", 60: "error", 119: "nan"})


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    journal = tmp_path_factory.mktemp("journal") / "whole.jsonl"
    result = scan(DATA, journal=journal, workers=2)
    assert [sample.index for sample in result.bad] == [0, 17, 60, 119]
    return journal, result


@settings(max_examples=25)
@given(data=st.data())
def test_a_scan_resumes_from_a_journal_cut_at_any_byte(whole, data):
    journal, expected = whole
    content, cut = journal.read_bytes(), journal.with_name("cut.jsonl")
    cut.write_bytes(content[: data.draw(st.integers(0, len(content)))])
    resumed = scan(DATA, journal=cut, workers=1)
    assert (resumed.bad, resumed.read) == (expected.bad, 120)
    lines = [json.loads(line) for line in cut.read_bytes().splitlines()[1:]]
    assert sum(len(line["entries"]) for line in lines) == 120


@settings(max_examples=300)
@given(data=st.data())
def test_a_cut_journal_holds_just_its_whole_lines(whole, data):
    content, cut = whole[0].read_bytes(), whole[0].with_name("cut.jsonl")
    kept = content[: data.draw(st.integers(content.index(b"\n") + 1, len(content)))]
    cut.write_bytes(kept)
    lines = [json.loads(line) for line in kept.split(b"\n")[1:-1]]
    assert merge([cut], ()).read == sum(len(line["entries"]) for line in lines)
    assert merge([cut, whole[0], cut], ()).bad == whole[1].bad


@given(
    st.lists(st.tuples(st.integers(0, 40), st.integers(0, 9))),
    st.integers(0, 50),
    st.integers(0, 50),
)
def test_coverage_is_a_set_of_positions(stretches, start, stop):
    coverage, model = Coverage(), set()
    for first, many in stretches:
        new = coverage.add(Stretch(0, first, [Entry()] * many))
        assert [n for each in new for n in each] == sorted(set(range(first, first + many)) - model)
        model.update(range(first, first + many))
    unread = [n for gap in coverage.gaps(range(start, stop)) for n in gap]
    assert (coverage.read, unread) == (len(model), sorted(set(range(start, stop)) - model))


def texts(folder, names):
    folder.mkdir()
    for name in ["labels", *names]:
        (folder / name).write_text("1")
    return Texts(str(folder))


def test_the_journal_of_other_data_is_refused_and_kept(tmp_path):
    journal = tmp_path / "j"
    first, second = texts(tmp_path / "a", "xy"), texts(tmp_path / "b", "xz")
    scan(Subset(first, [0, 1]), journal=journal)
    kept = journal.read_bytes()
    for other, why in [
        (Subset(first, [1, 0]), "dataset.indices differs"),
        (Subset(second, [0, 1]), r"dataset.dataset.(root|names) differs"),
        (Subset(first, [0]), "of length 2, and not of a Subset of length 1"),
        (first, "and not of scanned:Texts"),
    ]:
        with pytest.raises(UsageError, match=why):
            scan(other, journal=journal)
    assert journal.read_bytes() == kept


@pytest.mark.parametrize("content", [b"notes with no newline", b'{"schema": 1}\n', b"\xff\n"])
def test_another_file_is_left_alone(tmp_path, content):
    (tmp_path / "j").write_bytes(content)
    with pytest.raises(UsageError, match="not a scan's journal"):
        scan(DATA, journal=tmp_path / "j")
    assert (tmp_path / "j").read_bytes() == content


def test_damage_and_a_second_writer_are_named(whole, tmp_path):
    journal = Path(shutil.copy(whole[0], tmp_path))
    with journal_files.for_scanning(journal), pytest.raises(UsageError, match="still running"):
        scan(DATA, journal=journal)
    size = journal.stat().st_size
    journal.write_bytes(journal.read_bytes() + b"\0\0\n")
    with pytest.raises(UsageError, match=f"damaged in the line at byte {size:,}"):
        scan(DATA, journal=journal)


def test_a_stored_journal_gives_the_stored_result():
    stored = json.loads((STORED / "scan-schema-1.json").read_text())
    now = scans.document(merge([STORED / "journal-1.jsonl"], ()))
    for key in ("schema", "total", "read", "complete"):
        assert now[key] == stored[key]
    assert len(now["bad"]) == len(stored["bad"]) == 4
    assert all(
        old.items() <= new.items() for old, new in zip(stored["bad"], now["bad"], strict=True)
    )
