"""Typed output settings: any text is read or refused in one line."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_dataloader import UsageError
from pytest_dataloader.model.ini_text import meaning_of
from pytest_dataloader.model.output_paths import output_path
from pytest_dataloader.system.files import write_whole

AWKWARD = st.text("ab.,#; []'\"\n\0é-")


@given(AWKWARD, st.booleans())
def test_an_accepted_path_can_be_written(tmp_path_factory, text, from_ini):
    base = tmp_path_factory.mktemp("out")
    try:
        value = meaning_of(text, "key", is_path=True) if from_ini else text
        path = output_path(value, "key", base)
    except UsageError as error:
        assert str(error).startswith("key: ") and "\n" not in str(error)
    else:
        write_whole(path, "report")
        assert path.read_text() == "report"


@given(st.text("ab.,#; []'"), st.sampled_from(["", ' # it\'s "here"', "\t; here"]))
def test_quotes_keep_a_name_whole(name, comment):
    assert meaning_of(f'"{name}"{comment}', "key", is_path=True) == name


@pytest.mark.parametrize(
    ("link", "name", "words"),
    [("link", "link", "link"), ("absent", "link/r.json", "is a broken link")],
)
def test_a_link_that_leads_nowhere_is_refused(tmp_path, link, name, words):
    (tmp_path / "link").symlink_to(link)
    with pytest.raises(UsageError, match=f"cannot write to .*, since .*{words}"):
        output_path(name, "key", tmp_path)


@pytest.mark.skipif(os.getuid() == 0, reason="root may write anywhere")
def test_a_file_in_a_closed_folder_is_refused(tmp_path):
    (tmp_path / "r.json").touch()
    tmp_path.chmod(0o500)
    with pytest.raises(UsageError, match="no permission"):
        output_path("r.json", "key", tmp_path)
