"""The manual names all that the product offers."""

from pathlib import Path

import pytest

from pytest_dataloader.model.codes import CODES
from pytest_dataloader.model.settings import DECLARED

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize(("page", "names"), [("findings.md", CODES), ("settings.md", DECLARED)])
def test_the_manual_is_complete(page, names):
    text = (DOCS / page).read_text()
    assert [name for name in names if f"`{name}`" not in text] == []
