import pickle
import threading
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from pytest_dataloader.objects.pickles import find_culprits

LOCK = type(threading.Lock())
names = st.sampled_from(["a", "b", "c"])
graphs = st.recursive(
    st.integers() | st.text(max_size=3) | st.builds(threading.Lock),
    lambda parts: (
        st.lists(parts, max_size=3)
        | st.tuples(parts, parts)
        | st.dictionaries(names | st.integers(), parts, max_size=3)
        | st.dictionaries(names, parts, max_size=3).map(lambda held: SimpleNamespace(**held))
    ),
    max_leaves=12,
)


def locks_in(value):
    if isinstance(value, LOCK):
        return [value]
    parts = vars(value) if isinstance(value, SimpleNamespace) else value
    parts = parts.values() if isinstance(parts, dict) else parts
    return [] if isinstance(value, int | str) else [x for part in parts for x in locks_in(part)]


@given(graphs)
def test_each_path_leads_to_a_culprit_and_none_is_missed(graph):
    found = [eval(each.path, {"dataset": graph}) for each in find_culprits({"dataset": graph})]
    assert sorted(map(id, found)) == sorted(map(id, locks_in(graph)))


class Careful:
    def __init__(self):
        self.lock, self.me = threading.Lock(), self

    def __getstate__(self):
        return {"me": self.me}

    def __repr__(self):
        raise RuntimeError


def test_state_that_getstate_drops_is_not_blamed():
    assert pickle.dumps(Careful())
    assert find_culprits({"dataset": Careful()}) == ()


def test_a_key_whose_repr_raises():
    (found,) = find_culprits({"dataset": {Careful(): threading.Lock()}})
    assert found.path == "dataset[<Careful>]"
