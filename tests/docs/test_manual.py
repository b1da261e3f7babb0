"""The manual names all that the product offers."""

import re
from pathlib import Path

import pytest

from pytest_dataloader.model.codes import CODES
from pytest_dataloader.model.settings import DECLARED

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize(("page", "names"), [("findings.md", CODES), ("settings.md", DECLARED)])
def test_the_manual_is_complete(page, names):
    text = (DOCS / page).read_text()
    assert [name for name in names if f"`{name}`" not in text] == []


def test_the_files_that_the_architecture_page_names_exist():
    named = re.findall(r"`(\w+/[\w/]+\.py)`", (DOCS / "architecture.md").read_text())
    roots = (DOCS.parent, DOCS.parent / "pytest_dataloader")
    assert len(named) > 10
    assert [name for name in named if not any((root / name).exists() for root in roots)] == []


def test_the_readme_counts_the_findings():
    assert f"{len(CODES)} kinds of fault" in (DOCS.parent / "README.md").read_text()
