"""Writes small data in each library's own format, to `data/` in the working folder.

Each function returns a file to spoil. It is never the first, which many libraries read while the
loader is built.
"""

from pathlib import Path

import numpy as np
import torch
from PIL import Image

SAMPLES = 32
SHARDS = [range(start, start + 8) for start in range(0, SAMPLES, 8)]


def _noise(number, *shape):
    return np.random.default_rng(number).random(shape, dtype=np.float32)


def _picture(number, width=40):
    return Image.fromarray((255 * _noise(number, 40, width, 3)).astype(np.uint8))


def _path(name):
    path = Path("data", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def image_folder():
    for number in range(SAMPLES):
        _picture(number, 40 + number).save(_path(f"{'ab'[number % 2]}/{number:02}.jpg"))
    return _path("b/15.jpg")


def arrays():
    for number in range(SAMPLES):
        np.save(_path(f"{'aaab'[number % 4]}/{number:02}.npy"), _noise(number, 8))
    return _path("a/13.npy")


def texts_and_model():
    import transformers as hf

    words = [f"word{number}" for number in range(SAMPLES)]
    for number in range(SAMPLES):
        _path(f"{number:02}.txt").write_text(" ".join((words * 2)[number:][: 16 + number % 5]))
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    hf.BertTokenizer(vocab=vocabulary).save_pretrained("model")
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1}
    config = hf.BertConfig(vocab_size=len(tokens), num_hidden_layers=1, **sizes)
    hf.BertForMaskedLM(config).save_pretrained("model")
    return _path("13.txt")


def parquet_shards():
    import datasets

    # Each pass over a stream would else end with a pause of five seconds.
    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0
    for shard, numbers in enumerate(SHARDS):
        columns = {"id": numbers, "values": [_noise(number, 8) for number in numbers]}
        datasets.Dataset.from_dict(columns).to_parquet(_path(f"{shard}.parquet"))
    return _path("2.parquet")


def tar_shards():
    import webdataset

    for shard, numbers in enumerate(SHARDS):
        with webdataset.TarWriter(str(_path(f"{shard}.tar"))) as writer:
            for number in numbers:
                writer.write({"__key__": str(number), "png": _picture(number), "cls": number})
    return _path("2.tar")


def litdata_chunks():
    # Its `optimize` writes through this class too, but starts new interpreters for that.
    from litdata.streaming import Cache

    cache = Cache(str(_path("index.json").parent), chunk_size=4)
    for number in range(SAMPLES):
        cache[number] = {"id": number, "values": _noise(number, 8)}
    cache.done()
    cache.merge()
    return _path("chunk-0-2.bin")


def mds_shards():
    from streaming import MDSWriter

    columns = {"id": "int", "values": "ndarray:float32:64"}
    with MDSWriter(out="data", columns=columns, size_limit=2500) as writer:
        for number in range(SAMPLES):
            writer.write({"id": number, "values": _noise(number, 64)})
    return _path("shard.00002.mds")


def cuts():
    import lhotse
    import soundfile

    made = []
    for number in range(SAMPLES):
        path = _path(f"{number:02}.flac")
        soundfile.write(path, _noise(number, 3200 + 80 * number) - 0.5, 16000)
        cut = lhotse.Recording.from_file(path).to_cut()
        said = lhotse.SupervisionSegment(cut.id, cut.id, 0, cut.duration, text=f"word {number}")
        cut.supervisions.append(said)
        made.append(cut)
    lhotse.CutSet.from_cuts(made).to_file(_path("cuts.jsonl.gz"))
    return _path("13.flac")


def volumes():
    import nibabel

    for number in range(SAMPLES):
        volume = nibabel.Nifti1Image(_noise(number, 8, 8, 8), np.eye(4))
        nibabel.save(volume, _path(f"{number:02}.nii.gz"))
    return _path("13.nii.gz")


def graphs():
    from torch_geometric.data import Data

    for number in range(SAMPLES):
        nodes = torch.arange(3 + number % 4)
        ring = torch.stack([nodes, nodes.roll(1)])
        places = torch.from_numpy(_noise(number, len(nodes), 3))
        torch.save(Data(pos=places, edge_index=ring, y=number), _path(f"{number}.pt"))
    return _path("13.pt")


def spoil(path):
    """Leaves a file as an interrupted copy does, and in no text encoding."""
    content = path.read_bytes()
    # ITK reads a volume that is cut off after its header without a word.
    kept = 40 if path.suffix == ".gz" else len(content) // 2
    path.write_bytes(content[:kept] + b"\xff")
