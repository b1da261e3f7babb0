"""The manual names all that the product offers."""

import re
from pathlib import Path

from pytest_dataloader.model.codes import all_codes
from pytest_dataloader.model.settings import DECLARED

DOCS = Path(__file__).parents[2] / "docs"


def test_each_setting_is_in_the_manual():
    text = (DOCS / "settings.md").read_text()
    assert [name for name in DECLARED if f"`{name}`" not in text] == []


def test_each_finding_has_a_section():
    sections = re.findall(r"^### (.+)", (DOCS / "findings.md").read_text(), re.MULTILINE)
    assert sorted(sections) == sorted(all_codes())


def test_the_files_that_the_contributors_pages_name_exist():
    text = (DOCS / "architecture.md").read_text() + (DOCS.parent / "CONTRIBUTING.md").read_text()
    named = re.findall(r"`(\w+/[\w/]+\.py)`", text)
    roots = (DOCS.parent, DOCS.parent / "pytest_dataloader")
    assert len(named) > 10
    assert [name for name in named if not any((root / name).exists() for root in roots)] == []


def test_the_readme_counts_the_findings():
    assert f"{len(all_codes())} kinds of fault" in (DOCS.parent / "README.md").read_text()
