"""Loaders that are stopped, saved and resumed: broken ones, and healthy ones that look alike."""

import random
import re

import pytest
import torch
from pasting import as_list, code_in, editor_fixture, prose_of, values_of  # noqa: F401
from resumable import (
    Aliasing,
    AsksItsSampler,
    Drawn,
    LocalNoise,
    Misspelt,
    NeverRewinds,
    Packed,
    Reshuffled,
    SavesItsIterator,
    Shuffler,
    Skipping,
    Stream,
    Table,
    Thinned,
    Unseeded,
    doubled,
    only_noise,
    stateful,
    with_a_coin,
    with_a_new_id,
    with_noise,
)
from torch.utils.data import DataLoader, RandomSampler, WeightedRandomSampler, random_split

import pytest_dataloader
from pytest_dataloader import UsageError
from pytest_dataloader.model.codes import COMPARED
from pytest_dataloader.model.settings import Settings

pytest.importorskip("torchdata")
pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")

slow = pytest.mark.slow
TWO_EPOCHS = {"epochs": 2}
LARGE = 100_000


def settings(more=None):
    return {"resume": 3, "ignore": COMPARED, **(more or {})}


def shuffled(dataset, **options):
    return stateful(dataset, shuffle=True, **options)


def sampled(kind, dataset):
    return stateful(dataset, sampler=kind(dataset))


def hugging_face():
    datasets = pytest.importorskip("datasets")
    return datasets.Dataset.from_dict({"id": range(48)}).to_iterable_dataset(num_shards=4)


def cases(table, quick):
    """Each case in the cell with no workers and under fork. Only some run by default."""
    return [
        pytest.param(
            start, *case, id=f"{name}-{start}", marks=() if (name, start) in quick else slow
        )
        for name, case in table.items()
        for start in ("main", "fork")
    ]


#: The source, its settings, and words of the one caveat that it may have.
HEALTHY = {
    "shuffled": (lambda: shuffled(Table()), {"resume": [1, 11, 12, 15], **TWO_EPOCHS}, None),
    "own_sampler": (
        lambda: stateful(Table(), sampler=Shuffler()),
        {"resume": 15, **TWO_EPOCHS},
        None,
    ),
    "seeded_generator": (
        lambda: shuffled(
            Table(length=50), generator=torch.Generator().manual_seed(1), drop_last=True
        ),
        TWO_EPOCHS,
        None,
    ),
    "stream": (lambda: stateful(Stream()), {"resume": [1, 12, 13], **TWO_EPOCHS}, None),
    "persistent": (
        lambda: stateful(Stream()),
        {"resume": [3, 15], "persistent": True, **TWO_EPOCHS},
        None,
    ),
    "rare_snapshots": (
        lambda: stateful(Stream(), snapshot_every_n_steps=4),
        {"resume": [3, 6]},
        None,
    ),
    "unbatched": (lambda: stateful(Stream(), batch_size=None), {}, None),
    "noise_with_id": (lambda: stateful(Stream(with_noise)), {}, None),
    "noise_by_index": (lambda: shuffled(Table(only_noise)), {}, None),
    "noise_alone": (lambda: stateful(Stream(only_noise)), {}, "give a `sample_id`"),
    "noise_and_coin": (lambda: stateful(Stream(with_a_coin)), {}, "give a `sample_id`"),
    "new_ids": (lambda: stateful(Stream(with_a_new_id)), {}, "as they do in every run"),
    "local_noise_with_id": (lambda: stateful(LocalNoise(True)), {}, "other values in sample[1]"),
    "local_noise_alone": (lambda: stateful(LocalNoise(False)), {}, "other values in sample"),
    "unseeded_data": (lambda: shuffled(Drawn()), {}, None),
    "unseeded_order": (lambda: stateful(Unseeded(saves_seed=True)), {}, None),
    "thinned": (lambda: stateful(Thinned()), {}, "as they do in every run"),
    "random_order": (lambda: stateful(Reshuffled()), {}, "in another order"),
    "with_replacement": (
        lambda: stateful(Table(), sampler=WeightedRandomSampler([1] * 48, 48)),
        {},
        "as they do in every run",
    ),
    "random_split": (
        lambda: shuffled(random_split(Table(), [40, 8])[0]),
        {},
        "built under the first run's seed",
    ),
    "packed": (lambda: stateful(Packed(saves_rest=True)), {}, None),
    "cut_short": (lambda: shuffled(Table(with_noise, LARGE)), {"batches": 8}, None),
    "wrapper": (lambda: Skipping(Table()), {"resume": [3, 12], **TWO_EPOCHS}, None),
    "changing_wrapper": (lambda: Skipping(Table(), change=doubled), {}, None),
    "hugging_face": (lambda: stateful(hugging_face()), {"resume": [3, 7]}, None),
}
QUICK = {("shuffled", "fork"), ("noise_alone", "main"), ("local_noise_with_id", "main")}
QUICK |= {("unseeded_order", "main"), ("thinned", "main"), ("changing_wrapper", "main")}


@pytest.mark.parametrize(("start", "source", "more", "doubt"), cases(HEALTHY, QUICK))
def test_a_healthy_loader_passes(run, start, source, more, doubt):
    result = run(source, start, settings(more))
    assert [found.text for found in result.findings] == []
    caveats = [caveat for caveat in result.caveats if "resum" in caveat]
    assert [doubt in caveat for caveat in caveats] == [True] if doubt else not caveats


#: The source, its settings, and a pattern of the finding's first line.
BROKEN = {
    "behind": (lambda: stateful(Stream(off_by=-1)), {}, r"repeats [12] sample"),
    "ahead": (lambda: stateful(Stream(with_noise, off_by=1)), {}, r"skips [12] sample"),
    "behind_at_the_end": (lambda: stateful(Stream(off_by=-1)), {"resume": 12}, "repeats"),
    "behind_in_noise": (lambda: stateful(Stream(only_noise, off_by=-1)), {}, "repeats"),
    "behind_cut_short": (
        lambda: stateful(Stream(length=LARGE, off_by=-1)),
        {"batches": 8},
        r"repeats [12] samples? \(",
    ),
    "behind_persistent": (lambda: stateful(Stream(off_by=-1)), {"persistent": True}, "repeats"),
    "behind_rare_snapshots": (
        lambda: stateful(Stream(off_by=-1), snapshot_every_n_steps=2),
        {},
        "repeats",
    ),
    "torchs_shuffle": (lambda: sampled(RandomSampler, Table(only_noise)), {}, "repeats .* skips"),
    "unseeded_order": (lambda: stateful(Unseeded(saves_seed=False)), {}, "repeats .* skips"),
    "epoch_not_saved": (
        lambda: stateful(Table(), sampler=Shuffler(["position"])),
        {"resume": [3, 15], **TWO_EPOCHS},
        r"after 15 batches \(3 into epoch 1\), the loader repeats",
    ),
    "generator_not_saved": (lambda: stateful(Reshuffled(random.Random(0))), {}, "another order"),
    "rest_not_saved": (lambda: stateful(Packed(saves_rest=False)), {}, "skips"),
    "load_raises": (lambda: stateful(Misspelt()), {}, "the loader raised KeyError"),
    "no_pickle": (lambda: SavesItsIterator(Table()), {}, r"\['rest'\] cannot be pickled"),
    "wrapper": (lambda: Skipping(Table(), off_by=-1), {}, "repeats 4 samples"),
    "changing_wrapper": (lambda: Skipping(Table(), 1, doubled), {}, "skips 4 samples"),
    "hugging_face_buffer": (
        lambda: stateful(hugging_face().shuffle(0, buffer_size=8)),
        {},
        # Some releases cannot load this state in workers at all.
        "skips|raised",
    ),
}
QUICK = {("behind", "fork"), ("torchs_shuffle", "main"), ("epoch_not_saved", "main")}
QUICK |= {("load_raises", "main"), ("no_pickle", "main")}


@pytest.mark.parametrize(("start", "source", "more", "says"), cases(BROKEN, QUICK))
def test_a_broken_loader_is_found(find, start, source, more, says):
    found = find("resume-mismatch", source, start, settings(more))
    assert re.search(says, found.text.partition("\n")[0])
    assert found.without_workers


@pytest.mark.parametrize(
    "source",
    [
        lambda: AsksItsSampler(Table(), batch_size=4, sampler=Shuffler(), num_workers=2),
        pytest.param(lambda: stateful(Table(), sampler=Aliasing()), marks=slow),
    ],
    ids=["asks_its_sampler", "aliased_state"],
)
def test_a_state_that_counts_the_prefetch_needs_workers(run, find, source):
    found = find("resume-mismatch", source, "fork", settings())
    assert found.indices == list(Shuffler())[12:28]
    assert found.without_workers is False
    assert run(source, "main", settings()).ok


def test_a_position_that_outlives_its_epoch(find):
    found = find("resume-mismatch", lambda: stateful(NeverRewinds()), "main", settings(TWO_EPOCHS))
    assert "the next epoch skips 12 samples" in found.text


def test_ids_name_the_samples_of_a_noisy_stream(run, find):
    def name(sample):
        return int(sample[0])

    broken = stateful(Stream(only_noise, off_by=-1))
    found = find("resume-mismatch", broken, "fork", settings(), sample_id=name)
    assert sorted(found.ids) == ["14", "7"]
    healthy = run(stateful(Stream(only_noise)), "fork", settings(), sample_id=name)
    assert (healthy.findings, healthy.caveats) == ([], [])


@slow
def test_before_epoch_is_called_after_the_state_is_loaded(run):
    from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

    table = Table()
    loader = stateful(table, sampler=StatefulDistributedSampler(table, 1, 0))
    more = {"resume": [3, 15], **TWO_EPOCHS}
    result = run(loader, "fork", settings(more), before_epoch=lambda it, n: it.sampler.set_epoch(n))
    assert (result.findings, result.caveats) == ([], [])


@slow
@pytest.mark.parametrize("more", [{"start": "spawn"}, {"trainer": "fresh"}])
def test_under_spawn_and_in_a_fresh_trainer(run, find, more):
    find("resume-mismatch", stateful(Stream(off_by=-1)), "main", settings(more))
    assert run(stateful(Stream()), "main", settings(more)).ok


@pytest.mark.parametrize(
    ("more", "says"),
    [
        ({"resume": 13}, "resume=13 was not checked, since the run has only 12 batches"),
        ({"resume": 5, "batches": 5}, "resume=5 was not checked, since `batches` ends the epoch"),
    ],
)
def test_a_stop_that_is_not_reached_is_a_caveat(run, more, says):
    result = run(stateful(Stream(off_by=-1)), "main", settings(more))
    assert result.ok
    assert any(says in caveat for caveat in result.caveats)


def test_a_loader_with_no_state_is_refused(run):
    with pytest.raises(UsageError, match="which DataLoader lacks: use torchdata's"):
        run(DataLoader(Table()), "main", settings())


def test_among_several_loaders_one_with_no_state_is_a_caveat(run):
    loaders = {"val": DataLoader(Table()), "train": stateful(Stream(off_by=-1))}
    result = run(loaders, "main", settings())
    assert "train" in result.findings[0].text
    assert ["has no state" in caveat for caveat in result.caveats] == [True]


@pytest.mark.parametrize("value", [0, True, "3,x", -1, 2.5])
def test_a_stop_is_a_number_of_batches(value):
    with pytest.raises(UsageError, match="give the batches to stop after"):
        Settings().updated({"resume": value})


@pytest.mark.parametrize("value", ["off", False, None, "none", []])
def test_it_can_be_turned_off(value):
    assert Settings(resume=(3,)).updated({"resume": value}).resume == ()


REWINDING = """
    from resumable import Stream

    class Rewinding(Stream):
        def __iter__(self):
            rows = self.rows()
            # FIX
"""


def test_the_fix_for_a_restart_works(run, find, editor):
    cleared = "self.position = 0\nfor row in rows:\n    self.position += 1\n    yield row"
    broken = stateful(editor.save(REWINDING, fix=cleared).Rewinding())
    found = find("resume-mismatch", broken, "main", settings())
    assert "resumed after 3 batches, the loader repeats 12 samples" in prose_of(found)
    mended = stateful(editor.save(REWINDING, fix=code_in(found)[0]).Rewinding())
    result = run(mended, "fork", settings({"resume": [3, 15], **TWO_EPOCHS}), step=as_list)
    assert sorted(values_of(result)) == sorted(2 * list(range(48)))
    assert not result.caveats


def with_state_in_its_sampler():
    return DataLoader(Table(), batch_size=4, sampler=Shuffler())


def test_a_state_that_only_the_sampler_holds_is_resumed(run, find):
    assert run(with_state_in_its_sampler, "main", settings()).caveats == []
    found = find("resume-mismatch", with_state_in_its_sampler, "fork", settings())
    assert "skips 16 samples" in found.headline and "runs ahead" in found.fixes[0]
    assert "loader.batch_sampler.sampler was saved" in found.text


def test_nothing_says_that_training_saves_such_a_state_so_the_look_fails_no_test():
    alone, forked = pytest_dataloader.check(with_state_in_its_sampler, start="main,fork", epochs=1)
    assert (alone.looks, alone.caveats) == (["resume"], [])
    (caveat,) = forked.caveats
    assert "resume-mismatch" in caveat and "skips 16 samples" in caveat


REPRODUCED = {
    "sampler": ("DataLoader(Table(), 4, sampler=Shuffler())", "fork", []),
    "stream": ("stateful(Stream(off_by=-1))", "fork", []),
    "prefetch": ("AsksItsSampler(Table(), batch_size=4, sampler=Shuffler())", "fork", []),
    "shuffle": ("Skipping(Table(with_noise), shuffle=True)", "main", []),
    "second_epoch": (
        "stateful(Table(), sampler=Shuffler(['position']))",
        "main",
        ["--dl-resume=15", "--dl-epochs=2"],
    ),
    "next_epoch": ("stateful(NeverRewinds())", "main", ["--dl-epochs=2"]),
    "noise": ("stateful(Stream(only_noise, off_by=1))", "main", []),
    "cut_short": ("Skipping(Table(length=10**6), 1, doubled)", "main", ["--dl-batches=8"]),
    "load_raises": ("stateful(Misspelt())", "spawn", ["--dl-spawn=warm"]),
    "no_pickle": ("SavesItsIterator(Table())", "main", []),
}


@slow
@pytest.mark.parametrize(("source", "start", "options"), REPRODUCED.values(), ids=REPRODUCED)
def test_its_reproducer_is_verified(project, source, start, options):
    project.write(f"from resumable import *\ndef test_it(dl): dl.check(lambda: {source})")
    project.pytest(f"--dl-start={start}", "--dl-resume=3", "--dl-repro=out", *options)
    (found,) = project.runs[0]["findings"]
    assert found["code"] == "resume-mismatch"
    assert found["reproducer"]["verified"], found["reproducer"]


@slow
@pytest.mark.parametrize(
    "call",
    [
        "lambda: stateful(Stream(off_by=-1))",
        "lambda: stateful(Stream(only_noise, off_by=-1)), sample_id=lambda sample: int(sample[0])",
    ],
    ids=["field", "id"],
)
def test_its_reproducer_passes_once_the_fault_is_mended(project, call):
    project.write(f"from resumable import *\ndef test_it(dl): dl.check({call})")
    project.pytest("--dl-start=main", "--dl-resume=3", "--dl-repro=out")
    made = project.runs[0]["findings"][0]["reproducer"]
    assert (made["verified"], made["note"]) == (True, None)
    script = project.path / made["path"]
    assert "resumed == unbroken" in script.read_text()
    script.write_text(script.read_text().replace(" + self.off_by", ""))
    assert project.pytester.runpython(script).ret == 0
