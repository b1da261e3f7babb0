"""The fixes for workers whose state is stale, lost or shared with other workers."""

import collections

import pytest
from pasting import as_list, code_in, prose_of, values_of
from pasting import editor_fixture as editor_fixture

from pytest_dataloader.objects import snapshot

PERSISTENT = {"epochs": 3, "persistent": True}

CHANGING = """
    class Scale:
        def __init__(self, factor):
            self.factor = factor

    class Scheduled(Dataset):
        def __init__(self):
            self.value = {first}

        def __len__(self):
            return 8

        def __getitem__(self, index):
            value = self.value
            return index, {read}

        # FIX

    def before_epoch(loader, epoch):
        self = loader.dataset
        {change}
"""
EXACTLY = "repr(value)"
IN_FULL = "repr(value.tolist()) + str(value.dtype)"


def changing(first, change, read=EXACTLY):
    return CHANGING.format(first=first, change=change, read=read)


def read_by(run, module, start, settings):
    options = {"before_epoch": module.before_epoch, "batch_size": None, "step": list}
    return values_of(run(module.Scheduled, start, settings, **options))


def stale(find, module):
    options = {"before_epoch": module.before_epoch, "batch_size": None}
    return find("stale-worker-state", module.Scheduled, settings=PERSISTENT, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "first", "change", "read"),
    [
        ("spawn", "0", "self.value = epoch", EXACTLY),
        ("fork", "0.1", "self.value *= 0.3", EXACTLY),
        ("fork", "0", "self.value = epoch and epoch / 3", "repr(float(value))"),
        ("fork", "False", "self.value = epoch == 1", EXACTLY),
        ("spawn", "[0.1, 0.9]", "self.value = [0.1 + epoch / 3, 0.9]", EXACTLY),
        ("fork", "(8, 8)", "self.value = (8 + epoch, 8)", EXACTLY),
        ("fork", "[0.1, 0.9]", "self.value[0] += 0.3", "repr([float(n) for n in value])"),
        ("fork", "np.arange(4.0) / 3", "self.value = self.value[::-1]", IN_FULL),
        ("fork", "torch.ones(2, 2) / 3", "self.value += 0.1", IN_FULL),
    ],
)
def test_shared_memory_carries_the_same_values(run, find, editor, start, first, change, read):
    source = changing(first, change, read)
    broken = editor.save(source)
    (code,) = code_in(stale(find, broken))
    fixed = editor.save(source, fix=code)
    assert read_by(run, fixed, start, PERSISTENT) == read_by(run, broken, "main", {"epochs": 3})


@pytest.mark.parametrize(
    ("first", "change", "read"),
    [
        ("'easy'", "self.value = 'hard' * epoch", EXACTLY),
        ("{'p': 0.1}", "self.value['p'] += 0.1", EXACTLY),
        ("[1]", "self.value.append(epoch)", EXACTLY),
        ("(3, 0.5)", "self.value = (3, epoch / 4)", EXACTLY),
        ("Scale(0)", "self.value = Scale(epoch)", "value.factor"),
    ],
)
def test_what_shared_memory_cannot_carry(run, find, editor, first, change, read):
    module = editor.save(changing(first, change, read))
    found = stale(find, module)
    assert code_in(found) == [] and "persistent_workers=False" in found.text
    settings = {"epochs": 3}
    assert read_by(run, module, "fork", settings) == read_by(run, module, "main", settings)


def test_a_later_value_that_does_not_fit_is_not_truncated(find, editor):
    source = changing("0", "self.value = [0, 1, 1.5][epoch]")
    dataset = editor.save(source, fix=code_in(stale(find, editor.save(source)))[0]).Scheduled()
    with pytest.raises(AssertionError, match="no longer fits"):
        dataset.value = 1.5
    assert dataset.value == 0


def refuse(*args, **kwargs):
    raise AssertionError("the user's method was run")


@pytest.mark.parametrize("base", [dict, collections.OrderedDict, list])
def test_a_containers_own_methods_are_not_run(base):
    names = ["items", "keys", "clear", "__iter__", "__len__", "__copy__", "__reduce_ex__"]
    holder = type("Holder", (), {})()
    holder.value = type("Guarded", (base,), dict.fromkeys(names, refuse))([(0, 1)])
    before = snapshot.take({"dataset": holder}, copies=True)
    holder.value[0] = 2
    paths = snapshot.changed(before, snapshot.take({"dataset": holder}))
    assert paths == ["dataset.value"]
    snapshot.undo(before, paths)
    assert snapshot.changed(before, snapshot.take({"dataset": holder})) == []


SEEKING = """
    PATH = pathlib.Path(__file__).with_name("records")
    PATH.write_bytes(bytes(range(64)))
    FILE = open(PATH, "rb", buffering=0)

    def read(file, index):
        file.seek(index)
        time.sleep(0.005)
        return ord(file.read(1) or b"?")

    class Own(Dataset):
        def __init__(self):
            self.records = open(PATH, "rb", buffering=0)

        def __len__(self):
            return 48

        def __getitem__(self, index):
            # BEFORE_READ
            return read(self.records, index)

    class Global(Dataset):
        def __len__(self):
            return 48

        def __getitem__(self, index):
            return read(FILE, index)

    reopen = None
    # IN_MODULE
"""


@pytest.mark.parametrize(("kind", "place"), [("Own", "before_read"), ("Global", "in_module")])
def test_a_shared_file_position(run, find, editor, kind, place):
    found = find("data-mismatch", getattr(editor.save(SEEKING), kind), batch_size=8)
    code = code_in(found)[0].replace("...", 'open(PATH, "rb", buffering=0)')
    fixed = editor.save(SEEKING, **{place: code})
    result = run(getattr(fixed, kind), batch_size=8, worker_init_fn=fixed.reopen, step=as_list)
    assert values_of(result) == list(range(48))


def test_a_class_attribute_that_spawn_loses(run, find, editor):
    source = """
        class Labels(Dataset):
            table = [0] * 16

            def __init__(self):
                table = Labels.table = list(range(16))
                # FIX

            def __len__(self):
                return 16

            def __getitem__(self, index):
                return self.table[index]
    """
    found = find("data-mismatch", editor.save(source).Labels, "spawn")
    fixed = editor.save(source, fix=code_in(found)[0])
    assert values_of(run(fixed.Labels, "spawn", step=as_list)) == list(range(16))


@pytest.mark.slow
def test_the_order_of_a_set_and_the_hash_of_a_string(run, find, editor, monkeypatch):
    source = """
        class Labels(Dataset):
            def __init__(self):
                self.names = {f"class {n:02}" for n in range(16)}

            def __len__(self):
                return 16

            def __getitem__(self, index):
                name = f"class {index:02}"
                names, number = list(self.names), hash(name)
                # FIX
                return torch.tensor([names.index(name), number])
    """
    # Only new interpreters take this seed, so it differs from the test process's.
    monkeypatch.setenv("PYTHONHASHSEED", "31337")
    cold = {"spawn": "cold", "workers": 1}
    found = find("data-mismatch", editor.save(source).Labels(), "spawn", cold)
    assert "order of a set" in prose_of(found)
    fixed = editor.save(source, fix=code_in(found)[0])
    rows = values_of(run(fixed.Labels(), "spawn", cold, step=as_list))
    assert [label for label, _ in rows] == list(range(16))
    assert rows == [fixed.Labels()[index].tolist() for index in range(16)]
