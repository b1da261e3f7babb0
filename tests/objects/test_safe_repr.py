from hypothesis import given
from hypothesis import strategies as st

from pytest_dataloader.objects.graph import safe_repr

ATOMS = st.none() | st.integers() | st.floats() | st.text() | st.binary()
VALUES = st.recursive(
    ATOMS | st.sets(ATOMS) | st.frozensets(ATOMS),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(ATOMS, inner),
)


@given(VALUES, st.integers(4, 80))
def test_a_repr_is_exact_as_far_as_it_is_shown(value, limit):
    whole = repr(value)
    expected = whole if len(whole) <= limit else whole[: limit - 3] + "..."
    assert safe_repr(value, limit) == expected


def test_a_huge_container_is_not_turned_into_text_whole():
    shown = []

    class Item:
        def __repr__(self):
            shown.append(self)
            return "item"

    rows = [Item() for _ in range(1000)]
    for huge in (rows, set(rows), dict.fromkeys(rows), [rows] * 1000):
        shown.clear()
        assert safe_repr(huge, 60).endswith("...")
        assert len(shown) <= 60
