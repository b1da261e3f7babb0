"""A script, with its data folder, must fail for a stranger just as the loader did for its owner."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

slow = pytest.mark.slow

DATASETS = """
    import glob, os
    from pathlib import Path

    import numpy as np
    import torch
    from PIL import Image
    from torch.utils.data import Dataset, IterableDataset

    class Photos(Dataset):
        def __init__(self, root):
            self.paths = sorted(Path(root).glob("*/*.jpg"))

        def __len__(self):
            return len(self.paths)

        def __getitem__(self, index):
            return torch.tensor(np.array(Image.open(self.paths[index]).copy()))

    class Prices(Dataset):
        def __init__(self, root):
            self.file = os.path.join(root, "prices.txt")
            self.offsets = list(range(0, os.path.getsize(self.file), 4))

        def __len__(self):
            return len(self.offsets)

        def __getitem__(self, index):
            with open(self.file) as file:
                file.seek(self.offsets[index])
                return float(file.readline())

    class Shards(IterableDataset):
        def __init__(self, root):
            self.root = root

        def __iter__(self):
            for path in sorted(glob.glob(f"{self.root}/*.txt")):
                with open(path) as file:
                    yield from map(float, file)
"""


def photos(root):
    dice = np.random.default_rng(0)
    for number in range(60):
        file = root / ("cat" if number < 30 else "dog") / f"{number:02}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(dice.integers(0, 255, (32, 32, 3), dtype=np.uint8)).save(file)
    return root / "dog" / "41.jpg"


def truncated(root):
    file = photos(root)
    file.write_bytes(file.read_bytes()[:-200])


def greyscale(root):
    file = photos(root)
    Image.open(file).convert("L").save(file)


def malformed(root):
    root.mkdir(parents=True)
    for name in "abcde":
        (root / f"{name}.txt").write_text("1.5\n" * 8)
    (root / "prices.txt").write_text("1.5\n" * 70 + "4,5\n" + "1.5\n" * 30)


NOT_A_FLOAT = "ValueError: could not convert string to float: '4,5"
FAULTS = {
    "truncated": (truncated, "Photos", "OSError: image file is truncated", 1),
    "greyscale": (greyscale, "Photos", "RuntimeError: stack expects each tensor to be equal", 2),
    "malformed": (malformed, "Prices", NOT_A_FLOAT, 1),
    "shards": (malformed, "Shards", NOT_A_FLOAT, 1),
}


@pytest.fixture
def elsewhere(tmp_path_factory):
    return tmp_path_factory.mktemp("elsewhere")


def reproduce(project, source, *options):
    project.write(DATASETS, "datasets_of_mine.py")
    project.write(f"from datasets_of_mine import *\n{source}")
    project.pytest("--dl-repro=out", "--dl-start=main", *options)
    (run,) = project.runs
    return run["findings"][0]["reproducer"]


def hand_over(project, elsewhere, *deleted):
    """Moves the outputs to the stranger, and deletes all else. Returns the script."""
    shutil.move(project.path / "out", elsewhere)
    for folder in (project.path, *deleted):
        shutil.rmtree(folder, ignore_errors=True)
    (script,) = (elsewhere / "out").glob("*.py")
    return script


def errors_of(script, *args):
    command, environment = [sys.executable, script, *args], {**os.environ, "PYTHONPATH": ""}
    done = subprocess.run(
        command, cwd="/", env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode
    return done.stderr


def files_in(folder):
    return sorted(str(each.relative_to(folder)) for each in folder.rglob("*") if each.is_file())


def data_beside(script):
    return script.with_name(f"{script.stem}_data")


@pytest.mark.parametrize(
    ("fault", "absolute"),
    [
        pytest.param(
            fault, absolute, marks=[] if (fault, absolute) == ("truncated", False) else slow
        )
        for fault in FAULTS
        for absolute in (False, True)
    ],
)
def test_a_fault_in_the_data_outlives_the_project(project, elsewhere, fault, absolute):
    damage, dataset, error, needed = FAULTS[fault]
    root = elsewhere / "disk" / "data" if absolute else Path("data")
    damage(root)
    test = f"def test_it(dl): dl.check({dataset}({str(root)!r}), batch_size=8)"
    made = reproduce(project, test, "--dl-repro-data")
    assert (made["kind"], made["verified"], made["note"]) == ("standalone", True, None)
    script = hand_over(project, elsewhere, elsewhere / "disk")
    assert error in errors_of(script)
    files = files_in(data_beside(script))
    header = script.read_text().split('"""')[1]
    assert len(files) == needed and all(name in header for name in files)


@slow
def test_the_header_expects_what_the_script_prints(project):
    """In a worker, torch words this error in another way than in the script, which has none."""
    greyscale(Path("data"))
    test = "def test_it(dl): dl.check(Photos('data'), batch_size=8)"
    script = project.path / reproduce(project, test, "--dl-start=fork")["path"]
    (expected,) = re.findall("^Expected: (.*)", script.read_text(), re.M)
    assert expected in errors_of(script)


@slow
def test_no_data_leaves_unasked_and_the_script_says_what_it_needs(project, elsewhere):
    truncated(Path("data"))
    made = reproduce(project, "def test_it(dl): dl.check(lambda: Photos('data'), batch_size=8)")
    assert made["verified"] and "data/dog/41.jpg" in made["note"]
    assert [Path(name).suffix for name in files_in(project.path / "out")] == [".md", ".py"]
    assert "image file is truncated" in errors_of(project.path / made["path"])
    shutil.move(project.path / "data", elsewhere)
    script = hand_over(project, elsewhere)
    assert "lacks these files: data/dog/41.jpg" in errors_of(script)
    assert "image file is truncated" in errors_of(script, "--data", elsewhere)


LONG_TEXT = """
class Texts(Dataset):
    def __init__(self):
        self.texts = ["word " * 800] * 99 + ["confidential " * 300 + "\\r\\né" * 33]

    def __len__(self):
        return len(self.texts)

    def __getitem__(self, index):
        return len(self.texts[index].encode("ascii"))

def test_it(dl): dl.check(Texts())
"""


@slow
def test_a_record_in_memory_goes_to_the_data_folder(project, elsewhere):
    assert reproduce(project, LONG_TEXT, "--dl-repro-data")["verified"]
    script = hand_over(project, elsewhere)
    assert "can't encode character '\\xe9' in position 3902" in errors_of(script)
    assert len(files_in(data_beside(script))) == 1


@slow
def test_a_record_in_memory_stays_at_home_unasked(project):
    made = reproduce(project, LONG_TEXT)
    assert "repro_data" in made["note"] and len(files_in(project.path / "out")) == 2
    assert "lacks these files: from_memory/" in errors_of(project.path / made["path"])


@slow
def test_data_over_the_limit_is_not_copied(project):
    malformed(Path("data"))
    test = "def test_it(dl): data = Prices('data'); os.truncate(data.file, 2**27); dl.check(data)"
    made = reproduce(project, test, "--dl-repro-data")
    assert made["verified"] and "the limit is 100" in made["note"]
    assert len(files_in(project.path / "out")) == 2


@slow
def test_a_file_that_only_a_native_library_opens_is_found(project, elsewhere):
    h5py = pytest.importorskip("h5py")
    with h5py.File("rows.h5", "w") as file:
        file["rows"] = [1.0, 2.0]
    test = """
import h5py

class Rows(Dataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        with h5py.File("rows.h5") as file:
            return file["rows"][index]

def test_it(dl): dl.check(Rows())
"""
    assert reproduce(project, test, "--dl-repro-data")["kind"] == "standalone"
    script = hand_over(project, elsewhere)
    assert files_in(data_beside(script)) == ["rows.h5"]
    assert re.search("IndexError: Index .2. out of range", errors_of(script))


@slow
def test_reads_are_found_where_nothing_may_be_mounted(project, elsewhere):
    truncated(project.path / "data")
    test = "def test_it(dl): dl.check(lambda: Photos(Path(__file__).parent / 'data'))"
    made = reproduce(project, test, "--dl-repro-data", "--dl-shm-backend=emulated")
    assert made["kind"] == "standalone"
    assert "image file is truncated" in errors_of(hand_over(project, elsewhere))


MAPPED = """
class Mapped(Dataset):
    def __init__(self, mode):
        self.rows = np.load("rows.npy", mmap_mode=mode)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return int(self.rows[%s].sum())

def test_it(dl): dl.check(Mapped("r+"))
"""


@slow
@pytest.mark.parametrize(("rows", "copied"), [("index", []), ("index : index + 2", ["rows.npy"])])
def test_a_mapped_array_gives_its_row_or_else_its_file(project, elsewhere, rows, copied):
    table = np.ones((100, 4), order="F")
    table[41, 2] = np.nan
    np.save("rows.npy", table)
    made = reproduce(project, MAPPED % rows, "--dl-repro-data")
    assert (made["kind"], made["verified"], made["note"]) == ("standalone", True, None)
    script = hand_over(project, elsewhere)
    assert "cannot convert float NaN to integer" in errors_of(script)
    assert files_in(data_beside(script)) == copied
    assert ("mode='c'" in script.read_text()) == bool(copied)
