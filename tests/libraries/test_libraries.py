"""Other libraries' loaders. They need the `ecosystem` extra, and are skipped without it."""

import multiprocessing
import re
import threading

import pytest
import torch
from loaders import Blocks, Noisy
from torch.utils.data import DataLoader, Dataset, get_worker_info

from pytest_dataloader import UsageError, scan

pytestmark = pytest.mark.dataloader(start="main,fork,spawn", spawn="warm", workers=3)


class Crewed(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        info = get_worker_info()
        return info.num_workers if info else 0


def assert_varied(dl, source):
    assert set(dl.check(source, step=int).steps) == {dl.cell.workers}


def test_accelerate(dl):
    accelerate = pytest.importorskip("accelerate")
    assert_varied(dl, lambda: accelerate.Accelerator(cpu=True).prepare(DataLoader(Crewed())))


def test_torchdata(dl):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")
    assert_varied(dl, stateful.StatefulDataLoader(Crewed(), num_workers=1))


def test_webdataset(dl):
    webdataset = pytest.importorskip("webdataset")
    assert_varied(dl, webdataset.WebLoader(Crewed(), batch_size=None).map(abs))


@pytest.mark.dataloader(start="main")
def test_the_records_that_a_webdataset_handler_drops_are_named(dl, tmp_path):
    webdataset = pytest.importorskip("webdataset")
    shards = [str(tmp_path / f"{number}.tar") for number in range(3)]
    for number, shard in enumerate(shards):
        with webdataset.TarWriter(shard, encoder=False) as writer:
            for row in range(4):
                label = b"junk" if (number, row) == (1, 2) else b"%d" % (4 * number + row)
                writer.write({"__key__": f"{number}-{row}", "cls": label})

    def build():
        rows = webdataset.WebDataset(shards, shardshuffle=False).shuffle(100, seed=0)
        return rows.decode(handler=webdataset.ignore_and_continue).to_tuple("cls")

    assert "1 of 12 reads hid an error" in dl.check(build, batch_size=4).caveats[0]
    (bad,) = scan(build).bad
    assert (bad.code, bad.files) == ("hidden-error", [shards[1]])


@pytest.mark.slow
@pytest.mark.parametrize("streaming", [False, True])
def test_hugging_face_datasets(dl, streaming):
    table = pytest.importorskip("datasets").Dataset.from_dict({"id": range(30)})
    source = table.to_iterable_dataset(num_shards=3).shuffle(seed=1) if streaming else table
    result = dl.check(source, batch_size=5, step=lambda batch: batch["id"].tolist())
    assert sorted(n for batch in result.steps for n in batch) == list(range(30))


@pytest.mark.dataloader(start="fork")
def test_a_hugging_face_collator_is_measured(dl):
    transformers = pytest.importorskip("transformers")
    rows = [{"input_ids": [n] * 2**15} for n in range(16)]
    result = dl.check(rows, batch_size=2, collate_fn=transformers.DefaultDataCollator())
    assert result.shm.peak > 7 * 2 * 8 * 2**15


@pytest.mark.slow
@pytest.mark.dataloader(start="fork")
def test_monai_transforms_need_monais_loader(dl):
    monai = pytest.importorskip("monai")
    noise = monai.transforms.RandGaussianNoise(prob=1.0)
    dataset = monai.data.Dataset([torch.zeros(1, 4)] * 24, noise)
    with dl.finds("duplicate-randomness", match="dataset.transform"):
        dl.check(dataset, batch_size=2)
    dl.check(monai.data.DataLoader(dataset, batch_size=2, num_workers=1))


@pytest.mark.dataloader(start="main")
def test_thread_workers_are_refused(dl):
    monai = pytest.importorskip("monai")
    with pytest.raises(UsageError, match="ThreadDataLoader uses threads"):
        dl.check(monai.data.ThreadDataLoader(Crewed(), num_workers=2, use_thread_workers=True))


@pytest.mark.dataloader(start="main,fork")
def test_a_graph_that_lacks_a_key(dl):
    geometric = pytest.importorskip("torch_geometric")
    graphs = [geometric.data.Data(x=torch.ones(2, 1), weight=torch.ones(2)) for _ in range(8)]
    del graphs[6].weight
    with dl.finds("collate-error", match=r"dataset\[6\] differs.*weight"):
        dl.check(geometric.loader.DataLoader(graphs, batch_size=4))


def test_a_combined_loader(dl):
    utilities = pytest.importorskip("lightning.pytorch.utilities")
    both = utilities.CombinedLoader({"a": DataLoader(Crewed()), "b": DataLoader(Crewed())})
    result = dl.check(both, step=lambda item: [int(batch) for batch in item[0].values()])
    assert result.steps == [[dl.cell.workers] * 2] * 12


def crew(index):
    return multiprocessing.current_process().name, threading.current_thread().name


@pytest.mark.dataloader(start="main,spawn")
@pytest.mark.parametrize("method", ["thread", "process"])
def test_torchdatas_nodes(dl, method):
    nodes = pytest.importorskip("torchdata.nodes")
    node = nodes.ParallelMapper(nodes.IterableWrapper(range(12)), crew, 1, method=method)
    result = dl.check(node, step=tuple)
    assert (result.batches, result.cell.workers) == (12, dl.cell.workers)
    assert (result.loaders[0].start == "spawn") == (method == "process" and dl.cell.workers > 0)
    assert (crew(0) in result.steps) == (dl.cell.workers == 0)


@pytest.mark.slow
@pytest.mark.dataloader(start="main,spawn")
def test_grains_loader(dl):
    grain = pytest.importorskip("grain")
    sampler = grain.samplers.IndexSampler(24, grain.sharding.NoSharding(), num_epochs=1)
    loader = grain.DataLoader(data_source=list(range(24)), sampler=sampler, worker_count=1)
    result = dl.check(loader, step=int)
    assert (sorted(result.steps), result.caveats) == (list(range(24)), [])
    assert result.cell.workers == dl.cell.workers


@pytest.mark.dataloader(start="fork")
def test_timms_loader_that_keeps_its_workers(dl):
    loading = pytest.importorskip("timm.data.loader")
    noise = Noisy()
    with dl.finds("duplicate-randomness"):
        dl.check(lambda: loading.MultiEpochsDataLoader(noise, batch_size=4, num_workers=2))
    assert dl.check(lambda: loading.MultiEpochsDataLoader(range(64), num_workers=2)).caveats == []


SHUFFLED_AND_RESUMED = """
    import datasets
    from torchdata.stateful_dataloader import StatefulDataLoader

    def build():
        rows = datasets.Dataset.from_dict({"id": range(64)}).to_iterable_dataset(num_shards=4)
        return StatefulDataLoader(rows.shuffle(seed=0, buffer_size=8), batch_size=4, num_workers=2)

    def test_it(dl):
        dl.check(build)
"""


@pytest.mark.slow
def test_a_shuffled_hugging_face_stream_cannot_be_resumed(project):
    """A fault of the library's own. The reproducer shows it with nothing of the plugin's."""
    pytest.importorskip("torchdata")
    if pytest.importorskip("datasets").__version__ != "5.2.0":
        pytest.skip("the fault is known of datasets 5.2.0")
    project.write(SHUFFLED_AND_RESUMED)
    project.pytest("--dl-start=fork", "--dl-repro=repro", "--dl-repro-budget=1")
    ((found,),) = (run["findings"] for run in project.runs)
    assert found["code"] == "resume-mismatch" and "IndexError" in found["text"]
    assert found["reproducer"]["verified"]


STATEFUL = """
    from loaders import *
    from torchdata.stateful_dataloader import StatefulDataLoader

    def test_it():
        loader = StatefulDataLoader(Stream(sharded=False), num_workers=2)
        loader.state_dict()
        assert list(loader)

    if __name__ == "__main__":
        test_it()
"""


@pytest.mark.dataloader(start="fork")
def test_a_stateful_loader_in_a_script_and_in_an_audit(dl, project):
    pytest.importorskip("torchdata")
    with dl.finds("duplicate-samples", match="built at test_it.py:6"):
        dl.script(project.write(STATEFUL))
    project.pytest("--dl-audit", "--dl-start=fork").stdout.fnmatch_lines(["audit: 1 of 1 *"])


@pytest.mark.dataloader(start="fork", shm="1G")
def test_a_lightning_data_module(dl):
    lightning = pytest.importorskip("lightning")

    class Data(lightning.LightningDataModule):
        def setup(self, stage):
            self.data = Crewed()

        def train_dataloader(self):
            return DataLoader(self.data)

        def val_dataloader(self):
            return DataLoader(self.data, batch_size=4)

    assert [(each.name, each.batches) for each in dl.check(Data()).loaders] == [
        ("train", 12),
        ("val", 3),
    ]


def test_the_advice_for_accelerates_loader_is_enough(run, find):
    accelerate = pytest.importorskip("accelerate")

    def source(**options):
        loader = DataLoader(Blocks(), **{"num_workers": 2, "prefetch_factor": 4, **options})
        return lambda: accelerate.Accelerator(cpu=True).prepare(loader)

    text = find("shm-exhausted", source(), settings={"shm": "6500k"}).text
    workers, prefetch = map(
        int, re.search(r"num_workers=(\d), prefetch_factor=(\d)", text).groups()
    )
    mended = source(num_workers=workers, prefetch_factor=prefetch)
    result = run(mended, settings={"shm": "6500k"}, step=lambda batch: batch[0, 0].item())
    assert result.ok and result.steps == list(range(24))


@pytest.mark.slow
def test_a_loader_keeps_another_librarys_context(project):
    pytest.importorskip("loky")
    project.tests("""
        from loky.backend import get_context
        from torch.utils.data import DataLoader

        def test_it(dl):
            options = dict(num_workers=1, multiprocessing_context=get_context("loky"))
            dl.check(lambda: DataLoader(range(4), collate_fn=lambda rows: rows, **options))
    """)
    project.pytest("-k", "spawn").assert_outcomes(passed=1)
    assert project.runs[0]["cell"]["start"] == "loky"


LIGHTNING = """
    import lightning, torch
    from loaders import Numbers, missing
    from torch.utils.data import DataLoader

    class Model(lightning.LightningModule):
        def training_step(self, batch): pass
        def validation_step(self, batch): pass
        def configure_optimizers(self): pass

    train, val = DataLoader(Numbers(10**6)), DataLoader(Numbers(at=3, fault=missing))
    lightning.Trainer(max_epochs=9).fit(Model(), train, val)
"""


@pytest.mark.dataloader(start="main", workers=0, batches=5)
def test_lightning_validates_after_a_shortened_epoch(dl, project):
    pytest.importorskip("lightning")
    with dl.finds("dataset-error", match=r"dataset\[3\]"):
        dl.script(project.write(LIGHTNING, "train.py"))
