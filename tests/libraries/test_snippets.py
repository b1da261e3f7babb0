"""Runs each test of `docs/libraries.md` as it stands, with a planted fault, and on a bad file.

A library that is not installed is skipped. Each gets one pytest process, since importing it takes
longer than the rest. The healthy test runs in every cell if ALL_CELLS is set, and else under fork.
"""

import importlib.util
import os
import re
from pathlib import Path
from typing import NamedTuple

import pytest

HERE = Path(__file__).parent
PAGE = (HERE.parents[1] / "docs" / "libraries.md").read_text("utf-8")
SNIPPETS = dict(re.findall(r'```python title="test_(\w+)\.py"\n(.*?)```', PAGE, re.DOTALL))
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "disabled"}
NOT_COMPARED = re.compile("not (fully )?compared|would be missed|cannot be compared")


class Case(NamedTuple):
    #: The function of `formats.py` that writes its data.
    data: str
    #: What is replaced in the snippet, the finding that this must give, and words of that.
    fault: tuple[str, str]
    code: str
    words: str
    settings: str = 'start="fork"'
    #: The module that it needs, where that is not the snippet's name.
    needs: str | None = None


SPAWN, RANKS = 'start="spawn"', 'start="fork", world_size=2'
UNSPLIT = r"(Arrays\(.*?\)), (4|batch_size=4), shuffle=True", r"Unsplit('data'), 4"
AS_IT_IS = "^", ""
CASES = {
    "torchvision": Case(
        "image_folder",
        (r"v2.ToImage\(\)", "v2.ToImage(), v2.Lambda(lambda image: image)"),
        "unpicklable-callable",
        "transforms[1].lambd",
        SPAWN,
    ),
    "timm": Case(
        "image_folder",
        (r"\*\*options", "distributed=True, **options"),
        "frozen-shuffle",
        "set_epoch",
        f"{RANKS}, epochs=2",
    ),
    "fastai": Case(
        "image_folder",
        (r"item_tfms=(Resize\(.*?\))", r"item_tfms=[\1, lambda item: item]"),
        "unpicklable-callable",
        "after_item",
        SPAWN,
    ),
    "lightning": Case("arrays", UNSPLIT, "duplicate-samples", "_iterables['a']"),
    "transformers": Case(
        "texts_and_model",
        (r"Collator\(tokenizer\)", "None"),
        "collate-error",
        "expected sequence of length",
    ),
    "accelerate": Case("arrays", UNSPLIT, "duplicate-samples", "the workers repeat"),
    "datasets": Case(
        "parquet_shards", AS_IT_IS, "duplicate-samples", "split_dataset_by_node", RANKS
    ),
    "webdataset": Case(
        "tar_shards",
        ("shardshuffle=4", "shardshuffle=4, workersplitter=None"),
        "duplicate-samples",
        "the workers repeat 32",
    ),
    "litdata": Case(
        "litdata_chunks",
        ("drop_last=True", "drop_last=True, transform=lambda sample: sample"),
        "unpicklable-callable",
        "dataset.transform",
        SPAWN,
    ),
    "streaming": Case(
        "mds_shards",
        ("num_workers=2", "num_workers=2, collate_fn=lambda samples: samples"),
        "unpicklable-callable",
        "collate_fn",
        SPAWN,
    ),
    "lhotse": Case(
        "cuts",
        ("shuffle=True", "shuffle=True, world_size=1, rank=0"),
        "duplicate-samples",
        "the ranks repeat 32",
        RANKS,
    ),
    "torchio": Case(
        "volumes",
        (r"tio.RandomNoise\(\)", "tio.Lambda(lambda volume: volume)"),
        "unpicklable-callable",
        "dataset._subjects_iterable",
        SPAWN,
    ),
    "monai": Case(
        "volumes",
        ("import DataLoader, Dataset", "import Dataset\nfrom torch.utils.data import DataLoader"),
        "duplicate-randomness",
        "dataset.transform",
    ),
    "torch_geometric": Case(
        "graphs", ("torch_geometric.loader", "torch.utils.data"), "collate-error", "Data"
    ),
    "torchdata": Case("arrays", UNSPLIT, "duplicate-samples", "the workers repeat 32"),
    "nodes": Case(
        "arrays",
        (r"DistributedSampler\(.*?\)", "torch.utils.data.RandomSampler(arrays)"),
        "resume-mismatch",
        "Resuming showed this",
        needs="torchdata",
    ),
    "grain": Case("arrays", AS_IT_IS, "duplicate-samples", "the ranks repeat", RANKS),
    "spdl": Case("arrays", AS_IT_IS, "duplicate-samples", "the ranks repeat", RANKS),
}
CONFTEST = """
import formats, pytest

@pytest.fixture(scope="session", autouse=True)
def a_file():
    return formats.{data}()

@pytest.fixture(autouse=True)
def spoilt(request, a_file):
    whole = a_file.read_bytes()
    if "bad" in request.module.__name__:
        formats.spoil(a_file)
    open("spoilt.txt", "w").write(a_file.name)
    yield
    a_file.write_bytes(whole)
"""


def with_marker(snippet, settings):
    return f"{snippet}\nimport pytest\npytestmark = pytest.mark.dataloader({settings})\n"


def test_every_snippet_has_a_case_and_is_short():
    assert SNIPPETS.keys() == CASES.keys()
    for name, snippet in SNIPPETS.items():
        lines = [line for line in snippet.splitlines() if not re.match("$|import |from ", line)]
        assert len(lines) <= 10, name


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_snippet(project, monkeypatch, name):
    case, snippet = CASES[name], SNIPPETS[name]
    if not importlib.util.find_spec(case.needs or name):
        pytest.skip(f"{case.needs or name} is not installed")
    monkeypatch.setenv("PYTHONPATH", str(HERE), prepend=os.pathsep)
    for variable, value in {**OFFLINE, "HF_HOME": str(project.path / "hf")}.items():
        monkeypatch.setenv(variable, value)
    planted, changes = re.subn(*case.fault, snippet, count=1)
    assert changes
    project.write(CONFTEST.format(data=case.data), "conftest.py")
    project.write(snippet, "test_a_healthy.py")
    planted = f"import torch\nfrom my_data import Unsplit\n{planted}"
    project.write(with_marker(planted, case.settings), "test_b_planted.py")
    project.write(with_marker(snippet, 'start="fork"'), "test_c_bad_check.py")
    scanning = snippet.replace("dl.check(", "dl.scan(")
    project.write(with_marker(scanning, 'start="fork"'), "test_d_bad_scan.py")

    project.pytest(*[] if os.environ.get("ALL_CELLS") else ["--dl-start=fork"], looks=True)

    def runs_of(part):
        return [run for run in project.runs if part in run["nodeid"]]

    assert runs_of("healthy") and all(run["ok"] and run["batches"] for run in runs_of("healthy"))
    unsure = [each for run in runs_of("healthy") for each in run["caveats"]]
    assert len(set(filter(NOT_COMPARED.search, unsure))) == (name == "spdl"), unsure
    ((found,),) = (run["findings"] for run in runs_of("planted"))
    assert found["code"] == case.code and case.words in found["text"]
    bad_file = (project.path / "spoilt.txt").read_text()
    for part in ("bad_check", "bad_scan"):
        (run,) = runs_of(part)
        said = [*(each["text"] for each in run["findings"]), *run["caveats"]]
        assert bad_file in " ".join(said), part
