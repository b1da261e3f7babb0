import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_dataloader import UsageError
from pytest_dataloader.model.cell import cells_of
from pytest_dataloader.model.setting_help import HELP
from pytest_dataloader.model.settings import DECLARED, Settings
from pytest_dataloader.model.units import parse_size, show_size


@pytest.mark.parametrize("text", ["256M", "256m", "256MB", "256Mi", "256 MiB", "0.25g", 268435456])
def test_sizes_are_binary(text):
    assert parse_size(text) == 2**28


@pytest.mark.parametrize("text", ["0", "-1M", "1,5G", "3 parsecs", "", "1.5", True, "nan", "1e9"])
def test_bad_size_shows_a_valid_form(text):
    with pytest.raises(UsageError, match=r"shm: .* such as 256M"):
        Settings().updated({"shm": text})


@given(st.integers(1, 2**20), st.sampled_from("kmgtKMGT"), st.sampled_from(["", "b", "i", "iB"]))
def test_every_spelling_of_a_unit(number, unit, suffix):
    assert parse_size(f"{number}{unit}{suffix}") == number * 1024 ** " kmgt".index(unit.lower())


@given(st.integers(1, 2**50))
def test_a_shown_size_reads_back(size):
    assert parse_size(show_size(size)) == pytest.approx(size, rel=0.006)


@given(
    st.sampled_from(list(DECLARED)),
    st.recursive(st.none() | st.text() | st.integers() | st.floats() | st.booleans(), st.lists),
)
def test_any_value_is_read_or_refused_in_one_line(name, value):
    try:
        settings = Settings().updated({name: value})
    except UsageError as error:
        assert str(error).startswith(name) and "\n" not in str(error)
    else:
        assert settings.updated({name: getattr(settings, name)}) == settings


@given(st.lists(st.integers(0, 64), min_size=1, unique=True), st.sampled_from([",", ", ", " "]))
def test_a_list_reads_the_same_as_text(workers, comma):
    as_text = Settings().updated({"workers": comma.join(map(str, workers))})
    assert as_text == Settings().updated({"workers": workers})


@pytest.mark.parametrize(
    ("values", "ids"),
    [
        ({"start": "MAIN, Fork"}, ["main", "fork"]),
        ({"start": "fork", "workers": [0, 4]}, ["main", "fork-w4"]),
        (
            {"start": "spawn", "workers": 2, "prefetch": 4, "persistent": [False, True]},
            ["spawn-w2-p4", "spawn-w2-p4-persistent"],
        ),
    ],
)
def test_an_id_names_what_the_settings_chose(values, ids):
    assert [cell.id for cell in cells_of(Settings().updated(values))] == ids


@pytest.mark.parametrize(
    ("values", "words"),
    [({"worker": 2}, "'workers'"), ({"start": "spwan"}, "'spawn'"), ({"ignore": "hung"}, "'hang'")],
)
def test_a_misspelling_gets_a_suggestion(values, words):
    with pytest.raises(UsageError, match=f"did you mean {words}"):
        Settings().updated(values)


@pytest.mark.parametrize("name", ["shm", "memory", "worker_memory"])
@pytest.mark.parametrize("value", [256, "256"])
def test_a_forgotten_unit_gets_a_hint(name, value):
    with pytest.raises(UsageError, match=r"256 bytes\. Write 256M, 256G or 256B"):
        Settings().updated({name: value})
    for fix, size in (("256M", 2**28), ("256G", 2**38), ("256B", 256)):
        assert getattr(Settings().updated({name: fix}), name) == size


def test_every_setting_has_an_option():
    assert list(HELP) == list(DECLARED)


@pytest.mark.parametrize(
    ("name", "typed"),
    [("workers", "1,000"), ("workers", ["1,200"]), ("prefetch", "2 1,024"), ("resume", "5,1,050")],
)
def test_digits_in_groups_are_not_taken_for_a_list(name, typed):
    with pytest.raises(UsageError, match="is ambiguous"):
        Settings().updated({name: typed})


def test_a_list_that_cannot_be_one_number_is_read():
    made = Settings().updated({"workers": "0,128", "prefetch": "1,2,100", "resume": "3,100"})
    assert (made.workers, made.prefetch, made.resume) == ((0, 128), (1, 2, 100), (3, 100))
    assert Settings().updated({"workers": "1, 200"}).workers == (1, 200)
