"""The fixes that are given in words alone: each is followed as its reader would."""

import pytest
from loaders import MIB
from pasting import as_list, prose_of, values_of
from pasting import editor_fixture as editor_fixture

from pytest_dataloader.model.codes import COMPARED

EIGHT = list(range(8))
RECORDS = """
    import atexit, mmap, signal, sqlite3
    HERE = pathlib.Path(__file__).parent

    class Records(Dataset):
        def __init__(self):
            pass
            # INIT

        def __len__(self):
            return 8

        def __getitem__(self, index):
            # READ
            return index
"""


def test_a_truncated_file_is_copied_again(run, find, editor):
    read = """\
with open(HERE / "table", "r+b") as file, mmap.mmap(file.fileno(), 0) as table:
    if (HERE / "is_being_copied").exists():
        file.truncate(0)
    index = table[index]"""
    dataset = editor.save(RECORDS, read=read).Records()
    table, mark = editor.folder / "table", editor.folder / "is_being_copied"
    table.write_bytes(bytes(EIGHT))
    mark.touch()
    found = find("worker-crash", dataset, settings={"workers": 1, "shm": "16M"})
    assert "truncated, half copied or rewritten" in prose_of(found)
    mark.unlink()
    table.write_bytes(bytes(EIGHT))
    assert values_of(run(dataset, settings={"shm": "16M"}, step=as_list)) == EIGHT


def test_worker_memory_names_what_grows_before_the_kill(find, editor):
    read = """\
self.cache |= {(index, crop): np.ones(MIB, dtype=np.uint8) for crop in range(32)}
time.sleep(0.1)
if index == 7:  # as the system does when it runs out
    os.kill(os.getpid(), signal.SIGKILL)"""
    records = editor.save(RECORDS, init="self.cache = {}", read=read).Records
    found = find("worker-crash", records, settings={"workers": 1})
    assert "Set the `memory` or `worker_memory` setting" in prose_of(found)
    found = find("worker-memory", records, settings={"workers": 1, "worker_memory": "48M"})
    assert found.culprits == ["dataset.cache"]


def test_an_error_in_place_of_an_exit_names_its_record(find, editor):
    exits = editor.save(RECORDS, read="if index == 3: os._exit(1)")
    assert "Raise an error instead" in prose_of(find("worker-crash", exits.Records))
    raises = editor.save(RECORDS, read="if index == 3: raise ValueError('no label')")
    found = find("dataset-error", raises.Records)
    assert found.indices == [3] and "no label" in found.text


def test_a_samplers_arguments_are_matched_to_the_data(run, find, editor):
    source = """
        def build(weights):
            sampler = torch.utils.data.WeightedRandomSampler(weights, 8, replacement=False)
            return DataLoader(range(8), sampler=sampler)
    """
    build = editor.save(source).build
    found = find("sampler-error", lambda: build([1.0] * 6))
    assert "Check its arguments against the data" in prose_of(found)
    assert sorted(values_of(run(lambda: build([1.0] * 8), step=as_list))) == EIGHT


def test_a_sources_arguments_are_mended(run, find):
    found = find("source-error", lambda: range(0, 8, 0))
    assert "mend the call above or its arguments" in prose_of(found)
    assert "range(0, 8, 0)" in found.text
    assert values_of(run(lambda: range(0, 8, 1), step=as_list)) == EIGHT


@pytest.mark.slow
def test_what_a_worker_opened_is_closed_before_it_leaves(run, find, editor):
    read = """\
if get_worker_info():
    atexit.register(os.abort)  # as a native client does that is left open
    # CLOSE"""
    settings = {"spawn": "cold", "ignore": COMPARED}
    found = find("worker-crash", editor.save(RECORDS, read=read).Records, "spawn", settings)
    assert "Close what the worker opened" in prose_of(found)
    closed = editor.save(RECORDS, read=read, close="atexit.unregister(os.abort)")
    assert values_of(run(closed.Records, "spawn", settings, step=as_list)) == EIGHT


@pytest.mark.slow
def test_records_are_kept_in_a_store_on_disk(run, find, editor):
    bare = run(range(8), settings={"memory": "4G", "ignore": COMPARED}).memory.peak
    settings = {"memory": bare + 64 * MIB, "ignore": COMPARED}
    rows = "((n, f'{n:0400}') for n in range(400_000))"
    in_memory = editor.save(
        RECORDS, init=f"self.rows = dict({rows})", read="index = int(self.rows[index])"
    )
    found = find("memory-limit", in_memory.Records, settings=settings)
    assert "Keep the records on disk" in prose_of(found)
    read = """\
store = sqlite3.connect(HERE / "rows.db")
index = int(store.execute("select text from rows where id = ?", [index]).fetchone()[0])"""
    on_disk = editor.save(RECORDS, read=read)
    with on_disk.sqlite3.connect(editor.folder / "rows.db") as store:
        store.execute("create table rows (id integer primary key, text)")
        store.executemany("insert into rows values (?, ?)", eval(rows))
    store.close()
    assert values_of(run(on_disk.Records, settings=settings, step=as_list)) == EIGHT
