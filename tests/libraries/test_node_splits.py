"""Other libraries' ways to divide data among ranks, healthy and broken."""

import functools

import pytest
import torch.distributed as dist
from loaders import Numbers
from torch.utils.data import DataLoader, DistributedSampler

pytestmark = pytest.mark.dataloader(start="fork", world_size=2)


def hugging_face(shard_rows):
    import datasets
    from datasets.distributed import split_dataset_by_node

    def rows(shards):
        for shard, length in shards:
            yield from ({"id": 100 * shard + row} for row in range(length))

    shards = {"shards": list(enumerate(shard_rows))}
    stream = datasets.IterableDataset.from_generator(rows, gen_kwargs=shards)
    stream = split_dataset_by_node(stream, dist.get_rank(), dist.get_world_size())
    return DataLoader(stream, batch_size=4, num_workers=2)


@pytest.mark.slow
def test_split_dataset_by_node(dl):
    pytest.importorskip("datasets.distributed")
    dl.check(functools.partial(hugging_face, [12] * 4))


def id_of(sample):
    return sample["cls"]


def web(folder, shards):
    import webdataset

    urls = [str(folder / f"{shard}.tar") for shard in range(shards)]
    stream = webdataset.WebDataset(urls, shardshuffle=False, nodesplitter=webdataset.split_by_node)
    return DataLoader(stream.decode().map(id_of), batch_size=4, num_workers=2)


@pytest.fixture
def tars(tmp_path):
    webdataset = pytest.importorskip("webdataset")
    for shard in range(4):
        with webdataset.TarWriter(str(tmp_path / f"{shard}.tar")) as writer:
            for number in range(12 * shard, 12 * shard + 12):
                writer.write({"__key__": str(number), "cls": number})
    return tmp_path


@pytest.mark.slow
def test_webdataset_split_by_node(dl, tars):
    dl.check(functools.partial(web, tars, 4))


def prepared(has_own_sampler):
    import accelerate

    accelerator = accelerate.Accelerator(cpu=True)
    dataset = Numbers(66)
    if has_own_sampler:
        return accelerator.prepare(DataLoader(dataset, 4, sampler=DistributedSampler(dataset)))
    return accelerator.prepare(DataLoader(dataset, 4, shuffle=True))


@pytest.mark.slow
@pytest.mark.dataloader(epochs=2)
def test_accelerate_prepare(dl):
    pytest.importorskip("accelerate")
    assert dl.check(functools.partial(prepared, has_own_sampler=False)).batches == 2 * 9


def test_accelerate_prepare_splits_a_split_loader_again(dl):
    pytest.importorskip("accelerate")
    with dl.finds("missing-samples"):
        dl.check(functools.partial(prepared, has_own_sampler=True))
