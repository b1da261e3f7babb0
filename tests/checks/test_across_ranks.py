"""Faults between real ranks, their fixes, and the healthy splits that look like them."""

import pytest
import ranked
import torch.distributed as dist
from pasting import code_in, editor_fixture  # noqa: F401

TWO = {"world_size": 2}
TWO_EPOCHS = {**TWO, "epochs": 2}
slow = pytest.mark.slow


def of_all_ranks(batch):
    """The first number of each sample, from every rank."""
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, batch.reshape(len(batch), -1)[:, 0].tolist())
    return [value for values in gathered for value in values]


def read_together(result):
    assert result.ok, result.findings[0].text
    return [value for step in result.steps for value in step]


@pytest.mark.parametrize(
    "source",
    [
        ranked.holds_its_share,
        pytest.param(ranked.trimmed, marks=slow),
        pytest.param(ranked.weighted, marks=slow),
        pytest.param(ranked.augmented, marks=slow),
        pytest.param(ranked.names_its_rank, marks=slow),
        pytest.param(ranked.unseeded_names, marks=slow),
        pytest.param(ranked.seeded_by_rank, marks=slow),
        pytest.param(ranked.stream(ranked.by_shard, 48), marks=slow, id="stream"),
    ],
)
def test_a_healthy_split_passes(run, source):
    result = run(source, settings=TWO)
    assert result.ok, result.findings[0].text


@slow
def test_padding_is_counted(run):
    result = run(ranked.padded, settings={"world_size": 4})
    assert result.ok
    assert any("padding repeats 3 samples" in caveat for caveat in result.caveats)


@slow
def test_a_sampler_that_does_not_shuffle_is_not_frozen(run):
    assert run(ranked.in_order, "main", TWO_EPOCHS).ok


@slow
def test_a_run_that_is_cut_short_still_finds_equal_sequences(run, find):
    cut = {**TWO, "batches": 8}
    find("duplicate-samples", ranked.stream(ranked.by_worker_alone, None), settings=cut)
    assert run(ranked.stream(ranked.by_shard, None), settings=cut).ok


@pytest.mark.parametrize(
    "source", [ranked.own_file, pytest.param(ranked.long_and_split_twice, marks=slow)]
)
def test_a_second_split_is_found_where_the_samples_cannot_be_counted(find, source):
    assert "holds its own records" in find("missing-samples", source, "main", TWO).text


@slow
def test_a_second_split_of_unnamed_records_is_a_caveat(run):
    result = run(ranked.made_up_by_rank, "main", TWO)
    assert result.ok
    assert any("holds its own records" in caveat for caveat in result.caveats)


@slow
def test_a_split_that_follows_a_set_is_found_in_new_interpreters(find, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    assert "set of strings" in find("duplicate-samples", ranked.split_from_a_set, "main", TWO).text


def test_the_sampler_that_is_advised_splits_the_data(run, find, editor):
    (fix,) = code_in(find("duplicate-samples", ranked.unsplit, settings=TWO))
    mended = editor.save(
        """
        from loaders import Numbers

        def build():
            dataset = Numbers(32)
            # FIX
            return DataLoader(dataset, 4, sampler=sampler)
        """,
        fix=fix,
    )
    read = read_together(run(mended.build, settings=TWO, step=of_all_ranks))
    assert sorted(read) == list(range(32))


@slow
@pytest.mark.parametrize(
    ("code", "deal"),
    [("duplicate-samples", ranked.by_worker_alone), ("uneven-ranks", ranked.by_shard)],
)
def test_dealing_in_turn_mends_a_stream(run, find, editor, code, deal):
    (fix,) = code_in(find(code, ranked.stream(deal), settings=TWO))
    mended = editor.save(
        """
        def deal(self, records):
            # FIX
        """,
        fix=fix,
    )
    read = read_together(run(ranked.stream(mended.deal), settings=TWO, step=of_all_ranks))
    assert sorted(read) == list(range(48))


@slow
def test_stopping_together_mends_uneven_batches(run, find, editor):
    source = """
        def build():
            rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
            batches = [[index, index + 1] for index in range(0, 18, 2)][rank::ranks]
            # FIX
            return DataLoader(range(18), batch_sampler=batches)
    """
    (fix,) = code_in(find("uneven-ranks", editor.save(source).build, "main", TWO))
    result = run(editor.save(source, fix=fix).build, "main", TWO, step=of_all_ranks)
    assert sorted(read_together(result)) == list(range(16))


@slow
@pytest.mark.parametrize("source", [ranked.split, ranked.shuffled_stream])
def test_set_epoch_thaws_the_shuffle(run, find, editor, source):
    (fix,) = code_in(find("frozen-shuffle", source, "main", TWO_EPOCHS))
    mended = editor.save("def before_epoch(loader, epoch):\n    # FIX", fix=fix)
    result = run(source, "main", TWO_EPOCHS, before_epoch=mended.before_epoch, step=of_all_ranks)
    read = read_together(result)
    first, second = read[: len(read) // 2], read[len(read) // 2 :]
    assert first != second
    assert sorted(first) == sorted(second) == list(range(len(first)))


def noise_of_all_ranks(batch):
    return of_all_ranks(batch[1])


@slow
def test_adding_the_rank_to_the_seed_gives_fresh_noise(run, find, editor):
    (fix,) = code_in(find("duplicate-randomness", ranked.seeded_alike, settings=TWO))
    mended = editor.save(
        """
        import ranked

        def build(seed=7):
            # FIX
            return ranked.augmented()
        """,
        fix=fix,
    )
    noise = read_together(run(mended.build, settings=TWO, step=noise_of_all_ranks))
    assert len(set(noise)) == len(noise) == 48


@slow
@pytest.mark.parametrize(("name", "is_excused"), [("values", False), ("coco_val", True)])
def test_only_a_name_for_evaluation_excuses_reading_everything(run, name, is_excused):
    result = run(lambda: {name: ranked.unsplit()}, "main", TWO)
    assert [each.code for each in result.findings] == ([] if is_excused else ["duplicate-samples"])


@slow
def test_no_name_excuses_samples_that_no_rank_reads(find):
    find("missing-samples", lambda: {"val": ranked.split_twice()}, "main", TWO)
