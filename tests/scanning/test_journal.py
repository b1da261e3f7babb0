import json
import re
import shutil
import time
from datetime import datetime
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scanned import Flawed, Mapped, Texts
from torch.utils.data import Subset

from pytest_dataloader import UsageError, scan
from pytest_dataloader.features.scan import journal_files, outputs
from pytest_dataloader.features.scan.journal import Coverage, Entry, JournalBlock
from pytest_dataloader.features.scan.run import merge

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
    whole_lines = set(content.splitlines()[1:])
    lines = [json.loads(line) for line in kept.splitlines() if line in whole_lines]
    assert merge([cut], ()).read == sum(len(line["entries"]) for line in lines)
    assert merge([cut, whole[0], cut], ()).bad == whole[1].bad


@given(
    st.lists(st.tuples(st.integers(0, 40), st.integers(0, 9))),
    st.integers(0, 50),
    st.integers(0, 50),
)
def test_coverage_is_a_set_of_positions(blocks, start, stop):
    coverage, model = Coverage(), set()
    for first, many in blocks:
        new = coverage.add(JournalBlock(0, first, [Entry()] * many))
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


@pytest.mark.parametrize(("old", "new"), [(b"}\n", b"},\n"), (b'"part":0', b'"part":0.0')])
def test_a_whole_last_line_that_is_wrong_is_damage(whole, tmp_path, old, new):
    (tmp_path / "j").write_bytes(new.join(whole[0].read_bytes().rsplit(old, 1)))
    with pytest.raises(UsageError, match="damaged in the line"):
        merge([tmp_path / "j"], ())


def test_a_stored_journal_gives_the_stored_result():
    stored = json.loads((STORED / "scan-schema-1.json").read_text())
    now = outputs.document(merge([STORED / "journal-1.jsonl"], ()))
    for key in ("schema", "total", "read", "complete"):
        assert now[key] == stored[key]
    assert len(now["bad"]) == len(stored["bad"]) == 4
    assert all(
        old.items() <= new.items() for old, new in zip(stored["bad"], now["bad"], strict=True)
    )


def test_a_stored_journal_resumes_if_its_marks_agree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    journal = Path(shutil.copy(STORED / "journal-1-unfinished.jsonl", tmp_path))
    data = texts(Path("texts"), "abcdef")
    with pytest.raises(UsageError, match="indices differs"):
        scan(Subset(data, [0, 1, 2, 3, 4, 5]), journal=journal)
    result = scan(Subset(data, [5, 4, 3, 2, 1, 0]), journal=journal)
    assert (result.read, result.files) == (6, ["texts/e"])
    assert result.caveats[0].startswith("3 of the samples were read earlier, on or before 20")


RESAVED = {
    "windows": lambda text: text.replace(b"\n", b"\r\n"),
    "old mac": lambda text: text.replace(b"\n", b"\r"),
    "blank last line": lambda text: text + b"\n",
    "blank lines": lambda text: b"\n" + text.replace(b"\n", b" \n\r\n"),
    "no last line end": lambda text: text.rstrip(),
    "byte order mark": lambda text: b"\xef\xbb\xbf" + text,
    "torn and then ended": lambda text: text + b'{"part":0,"sta\r\n\r\n',
}


@pytest.mark.parametrize("resave", RESAVED.values(), ids=RESAVED)
def test_a_journal_that_an_editor_saved_reads_and_resumes(whole, tmp_path, resave):
    journal, content = tmp_path / "j", whole[0].read_bytes()
    journal.write_bytes(resave(content))
    assert merge([journal], ()) == merge([whole[0]], ())
    lines = content.splitlines(keepends=True)[:20]
    journal.write_bytes(resave(b"".join(lines)))
    resumed = scan(DATA, journal=journal)
    earlier = sum(len(json.loads(line)["entries"]) for line in lines[1:])
    assert resumed.caveats[0].startswith(f"{earlier} of the samples were read earlier")
    assert resumed.bad == merge([journal], ()).bad == whole[1].bad


@pytest.mark.parametrize("limit", [None, 3])
def test_a_finished_journal_is_scanned_anew(tmp_path, limit):
    data, journal = texts(tmp_path / "a", "wxyz"), tmp_path / "j"
    assert scan(data, journal=journal, limit=limit).ok
    older = Path(shutil.copy(journal, tmp_path / "older"))
    (tmp_path / "a" / "x").write_text("junk")
    again = scan(data, journal=journal, limit=limit)
    assert ([each.index for each in again.bad], again.caveats) == ([1], [])
    assert merge([older, journal], ()).bad == again.bad


def test_a_finished_stream_and_a_function_with_new_data_are_scanned_anew(tmp_path):
    flaws = {}

    def build():
        return Mapped(flaws, length=50 + len(flaws))

    assert scan(build, journal=tmp_path / "j").ok
    flaws[7] = "error"
    again = scan(build, journal=tmp_path / "j")
    assert ([each.index for each in again.bad], again.read) == ([7], 51)


def test_a_lower_limit_neither_repeats_nor_drops_an_unfinished_scan(tmp_path):
    scan(Flawed(), journal=tmp_path / "j", limit=60)
    with pytest.raises(UsageError, match="has come past this limit"):
        scan(Flawed(), journal=tmp_path / "j", limit=10)
    resumed = scan(Flawed(), journal=tmp_path / "j")
    assert "none is bad of the 40 read now, and none was of those read earlier" in resumed.text


def test_merge_gives_the_date_of_what_it_shows(whole, tmp_path):
    assert abs(datetime.fromisoformat(whole[1].read_until).timestamp() - time.time()) < 86400
    dated = re.sub(rb'"at":\d+', b'"at":1700000000', whole[0].read_bytes())
    (tmp_path / "j").write_bytes(dated.replace(b"1700000000", b"1600000000", 1))
    merged = merge([tmp_path / "j"], ())
    assert merged.text.endswith("read between 2020-09-13 12:26 UTC and 2023-11-14 22:13 UTC.")
    assert outputs.document(merged)["read_from"] == "2020-09-13T12:26:40+00:00"
    assert "2023-11-14T22:13:20" in outputs.page(merged)
