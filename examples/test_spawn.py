"""Loaders that work under fork and fail under spawn, as on macOS and Windows."""

import pytest
from torch.utils.data import Dataset


class Letters(Dataset):
    def __init__(self, path):
        self.file = path.open("rb")

    def __len__(self):
        return 1

    def __getitem__(self, index):
        self.file.seek(index)
        return self.file.read(1)


class LazyLetters(Dataset):
    def __init__(self, path):
        self.path = path

    def __len__(self):
        return 1

    def __getitem__(self, index):
        with self.path.open("rb") as file:
            file.seek(index)
            return file.read(1)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "letters").write_bytes(b"abcd")
    return tmp_path / "letters"


def test_open_handle(dl, path):
    with dl.finds("unpicklable-state", match="dataset.file", only="spawn,forkserver"):
        dl.check(lambda: Letters(path))
    dl.check(LazyLetters(path))


def as_list(rows):
    return list(rows)


def test_nested_collate(dl):
    def nested(rows):
        return list(rows)

    with dl.finds("unpicklable-callable", match="collate_fn", only="spawn,forkserver"):
        dl.check(range(8), batch_size=2, collate_fn=nested)
    dl.check(range(8), batch_size=2, collate_fn=as_list)
