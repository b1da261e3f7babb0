"""Each library's own fix, applied to the library itself. All the data must then come."""

import functools

import pytest
import torch
from pasting import as_list, code_in, prose_of, values_of
from pasting import editor_fixture as editor_fixture

from pytest_dataloader.model.codes import COMPARED

pytestmark = pytest.mark.slow

TWO_RANKS = {"world_size": 2}


def read_by_ranks(run, source, folder):
    """What two ranks gave together, in equal numbers of batches. A result has only one's steps."""

    def note(batch):
        with open(folder / f"rank-{torch.distributed.get_rank()}", "a") as file:
            print(*batch.tolist(), file=file)

    # The plugin's own comparison would start new interpreters, which takes long.
    result = run(source, settings={**TWO_RANKS, "ignore": COMPARED}, step=note)
    assert result.findings == []
    first, second = ((folder / f"rank-{rank}").read_text() for rank in range(2))
    assert first.count("\n") == second.count("\n")
    return sorted(map(int, (first + second).split()))


def parts_of(block):
    """The definitions of a block, and then its statements."""
    definitions, _, statements = block.partition("\n\n")
    return {"in_module": definitions, "fix": statements}


HUGGING_FACE = """
    import datasets
    from datasets.distributed import split_dataset_by_node
    # IN_MODULE

    def rows(shards):
        yield from ({{"id": row}} for shard in shards for row in shard)

    def ids(samples):
        return torch.tensor([sample["id"] for sample in samples])

    def build():
        stream = datasets.IterableDataset.from_generator(rows, gen_kwargs={{"shards": {shards}}})
        # FIX
        return DataLoader(stream, batch_size=4, num_workers=2, collate_fn=ids)
"""
EQUAL_SHARDS = [range(start, start + 12) for start in range(0, 48, 12)]


@pytest.fixture
def hugging_face(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return pytest.importorskip("datasets")


def test_a_hugging_face_stream_is_divided_among_ranks(run, find, editor, hugging_face, tmp_path):
    source = HUGGING_FACE.format(shards=EQUAL_SHARDS)
    found = find("duplicate-samples", editor.save(source).build, settings=TWO_RANKS)
    (block,) = code_in(found)
    assert read_by_ranks(run, editor.save(source, fix=block).build, tmp_path) == list(range(48))


def test_unequal_hugging_face_shards_are_dealt_by_row(run, find, editor, hugging_face, tmp_path):
    source = HUGGING_FACE.format(shards=[*EQUAL_SHARDS[:3], range(36, 61)])
    by_node = "stream = split_dataset_by_node(stream, torch.distributed.get_rank(), 2)"
    found = find("uneven-ranks", editor.save(source, fix=by_node).build, settings=TWO_RANKS)
    fixed = editor.save(source, **parts_of(code_in(found)[0]))
    # Row 60 is alone in its round.
    assert read_by_ranks(run, fixed.build, tmp_path) == list(range(60))


def test_a_hugging_face_stream_needs_no_split_by_worker(run, find, editor, hugging_face):
    source = """
        import datasets

        class Rows(IterableDataset):
            def __init__(self):
                self.rows = datasets.Dataset.from_dict({{"id": range(48)}}).to_iterable_dataset(4)

            def __iter__(self):
                start, step = {split}
                return (row["id"] for row in itertools.islice(self.rows, start, None, step))
    """
    found = find("missing-samples", editor.save(source.format(split="share()")).Rows())
    assert "Yield every row of dataset.rows" in prose_of(found) and not code_in(found)
    fixed = editor.save(source.format(split="0, 1")).Rows()
    assert sorted(values_of(run(fixed, step=as_list))) == list(range(48))


def test_a_hugging_face_stream_resumes_with_no_buffer(run, find, editor, hugging_face):
    pytest.importorskip("torchdata")
    source = """
        import datasets
        from torchdata.stateful_dataloader import StatefulDataLoader

        def build(seed=0):
            stream = datasets.Dataset.from_dict({"id": range(48)}).to_iterable_dataset(4)
            # FIX
            return StatefulDataLoader(stream, batch_size=4)
    """
    broken = editor.save(source, fix="stream = stream.shuffle(seed=seed, buffer_size=8)")
    found = find("resume-mismatch", broken.build, "main", {"resume": 3})
    fixed = editor.save(source, fix=code_in(found)[0])
    result = run(fixed.build, "main", {"resume": 3}, step=lambda batch: batch["id"].tolist())
    assert sorted(values_of(result)) == list(range(48)) != values_of(result)


WEB = """
    import webdataset
    # IN_MODULE

    def number(sample):
        return int(sample["cls"])

    def build(urls):
        # FIX
        return DataLoader(dataset.map(number), batch_size=4, num_workers=2)
"""


@pytest.fixture
def web(editor, tmp_path):
    """Gives the function that builds a loader over this many shards of 12 samples."""
    webdataset = pytest.importorskip("webdataset")
    urls = [str(tmp_path / f"{shard}.tar") for shard in range(4)]
    for shard, url in enumerate(urls):
        with webdataset.TarWriter(url) as writer:
            for number in range(12 * shard, 12 * shard + 12):
                writer.write({"__key__": str(number), "cls": number})
    return lambda shards, **blocks: functools.partial(
        editor.save(WEB, **blocks).build, urls[:shards]
    )


def web_dataset(arguments=""):
    return f"dataset = webdataset.WebDataset(urls, shardshuffle=False, {arguments})"


@pytest.mark.parametrize(
    ("code", "arguments"), [("dataset-error", ""), ("duplicate-samples", "nodesplitter=None")]
)
def test_a_webdataset_gets_its_node_splitter(run, find, web, tmp_path, code, arguments):
    found = find(code, web(4, fix=web_dataset(arguments)), settings=TWO_RANKS)
    (block,) = code_in(found)
    assert read_by_ranks(run, web(4, fix=block), tmp_path) == list(range(48))


def test_a_webdataset_lets_a_worker_idle(run, find, web):
    found = find("dataset-error", web(1, fix=web_dataset()))
    (block,) = code_in(found)
    assert values_of(run(web(1, fix=block), step=as_list)) == list(range(12))


def test_an_empty_webdataset_is_not_silenced(find, web):
    found = find("dataset-error", web(2, fix=web_dataset("select_files=str.isspace")))
    assert "select_files" in found.fixes[0] and "empty_check" not in "".join(found.fixes)


@pytest.mark.parametrize(("code", "shards"), [("dataset-error", 1), ("uneven-ranks", 3)])
def test_too_few_webdataset_shards_are_dealt_by_sample(run, find, web, tmp_path, code, shards):
    arguments = f"nodesplitter=webdataset.split_by_node, empty_check={shards == 1}"
    found = find(code, web(shards, fix=web_dataset(arguments)), settings=TWO_RANKS)
    fixed = web(shards, **parts_of(code_in(found)[0]))
    assert read_by_ranks(run, fixed, tmp_path) == list(range(12 * shards))


LMDB = """
    import lmdb
    # FIX

    def opened(path):
        return lmdb.open(path, readonly=True, lock=False)

    class Records(Dataset):
        def __init__(self, path):
            self.path = path
            {in_init}

        def __len__(self):
            return 8

        def __getitem__(self, index):
            with {environment}.begin() as txn:
                return int(txn.get(b"%d" % index))

    def build(path, copies):
        parts = [Records(path) for _ in range(copies)]
        return DataLoader(torch.utils.data.ConcatDataset(parts), 4, num_workers=2)
"""


@pytest.mark.parametrize(
    ("code", "start", "environment", "copies"),
    [
        ("unpicklable-state", "spawn", "self.env", 1),
        ("dataset-error", "fork", "opened(self.path)", 1),
        ("source-error", "main", "self.env", 2),
    ],
    ids=["pickled", "opened-again", "opened-twice"],
)
def test_an_lmdb_environment_is_opened_once(
    run, find, editor, tmp_path, code, start, environment, copies
):
    lmdb, path = pytest.importorskip("lmdb"), str(tmp_path / "records")
    with lmdb.open(path) as env, env.begin(write=True) as txn:
        for index in range(8):
            txn.put(b"%d" % index, b"%d" % index)
    broken = editor.save(LMDB.format(in_init="self.env = opened(path)", environment=environment))
    (block,) = code_in(find(code, functools.partial(broken.build, path, copies), start))
    source = LMDB.format(in_init="environment(path).stat()", environment="environment(self.path)")
    fixed = functools.partial(editor.save(source, fix=block).build, path, 2)
    for each in dict.fromkeys([start, "fork"]):
        assert values_of(run(fixed, each, step=as_list)) == 2 * list(range(8))


DRAWN = """
    import json
    from torchdata.stateful_dataloader import StatefulDataLoader

    class Rows(IterableDataset):
        def __init__(self):
            self.left = list(range(32))
            {made}

        def __iter__(self):
            while self.left:
                yield self.left.pop({rng}.choice(len(self.left)))

        def state_dict(self):
            state = {{"left": list(self.left)}}
            # SAVE
            return state

        def load_state_dict(self, state):
            self.left = list(state["left"])
            # LOAD

    def build():
        return StatefulDataLoader(Rows(), batch_size=4)
"""


@pytest.mark.parametrize(
    ("made", "rng"),
    [
        ("self.rng = np.random.Generator(np.random.Philox(0))", "self.rng"),
        ("self.rng = np.random.RandomState(0)", "self.rng"),
        ("np.random.seed(0)", "np.random"),
    ],
)
def test_a_numpy_generators_state_is_saved_so_that_torch_loads_it(run, find, editor, made, rng):
    pytest.importorskip("torchdata")
    source, settings = DRAWN.format(made=made, rng=rng), {"resume": 3}
    save, load = code_in(find("resume-mismatch", editor.save(source).build, "main", settings))
    result = run(editor.save(source, save=save, load=load).build, "main", settings, step=as_list)
    # A state that torch.load refuses would be a caveat.
    assert sorted(values_of(result)) == list(range(32)) and result.caveats == []
