"""The commands share `--json=FILE`, and the library functions take what the fixture takes."""

import json
import sys

import pytest

import pytest_dataloader
from pytest_dataloader import UsageError

DATA = """
    import torch

    def loader():
        return torch.utils.data.DataLoader(torch.zeros(64, 2), batch_size=4)

    if __name__ == "__main__":
        list(loader())
"""
slow = pytest.mark.slow


@pytest.fixture
def command(project):
    project.write(DATA, "data.py")
    return lambda *args: project.pytester.run(sys.executable, "-m", "pytest_dataloader", *args)


@pytest.mark.parametrize(
    ("words", "key"),
    [
        ("doctor", "python"),
        ("check --start=main data.py:loader", "runs"),
        pytest.param("size --start=fork data.py:loader", "minimum", marks=slow),
        pytest.param("scan data.py:loader", "bad", marks=slow),
        pytest.param("script --start=main data.py", "runs", marks=slow),
        pytest.param("profile --workers=1 data.py:loader", "schema", marks=slow),
        pytest.param(f"watch -- {sys.executable} data.py", "runs", marks=slow, id="watch"),
    ],
)
def test_json_goes_to_a_file_beside_the_text_and_replaces_only_its_own(
    command, project, words, key
):
    name, *rest = words.split()
    result = command(name, "--json=out.json", *rest)
    assert result.ret == 0 and not result.stdout.str().startswith("{")
    assert key in json.loads((project.path / "out.json").read_text())
    refused = command(name, "--json=data.py", *rest)
    assert refused.ret == 2 and "def loader" in (project.path / "data.py").read_text()


def test_a_bare_json_does_not_take_the_target_for_its_file(command):
    result = command("check", "--start=main", "--json", "data.py:loader")
    assert json.loads(result.stdout.str())["runs"][0]["batches"] == 16


def test_the_library_takes_a_loaders_arguments_as_keywords_or_as_a_dict():
    (by_keyword,) = pytest_dataloader.check(range(8), batch_size=2, start="main")
    (by_dict,) = pytest_dataloader.check(range(8), {"batch_size": 2}, start="main")
    assert by_keyword.batches == by_dict.batches == 4
    with pytest.raises(UsageError, match="batch_size is given twice"):
        pytest_dataloader.check(range(8), {"batch_size": 2}, batch_size=4)
