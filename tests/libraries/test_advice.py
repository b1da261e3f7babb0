"""Fixes that go through other libraries. These are skipped without the `ecosystem` extra."""

import pytest
from pasting import as_list, assert_fresh_noise, code_in, values_of
from pasting import editor_fixture as editor_fixture

pytestmark = pytest.mark.slow

TWO_EPOCHS = {"epochs": 2}
PERSISTENT = {"epochs": 2, "persistent": True}
BATCHES = {"batch_size": 4, "step": as_list}


@pytest.mark.parametrize("transform", ["Compose([Compose([noise()]), noise()])", "noise()"])
def test_monais_generators(run, find, editor, transform):
    pytest.importorskip("monai")
    source = f"""
        from monai.transforms import Compose, RandShiftIntensity

        def noise():
            return RandShiftIntensity((0, 0.4), prob=1.0)

        class Images(Dataset):
            def __init__(self):
                self.transform = {transform}

            def __len__(self):
                return 32

            def __getitem__(self, index):
                return float(self.transform(torch.full((1, 1), index, dtype=torch.float64)))

        # FIX
    """
    found = find("duplicate-randomness", editor.save(source).Images(), **BATCHES)
    fixed = editor.save(source, fix=code_in(found)[0])
    options = {"worker_init_fn": fixed.worker_init_fn, **BATCHES}
    assert_fresh_noise(run(fixed.Images(), settings=PERSISTENT, **options), 32)


def test_albumentations_generators(run, find, editor, monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    pytest.importorskip("albumentations")
    source = """
        import albumentations as A

        class Images(Dataset):
            def __init__(self):
                self.transform = A.Compose([A.HorizontalFlip(), A.Compose([A.VerticalFlip()])])

            def __len__(self):
                return 64

            def __getitem__(self, index):
                image = np.arange(4, dtype=np.uint8).reshape(2, 2)
                return self.transform(image=image)["image"].flatten()

        # FIX
    """
    found = find("duplicate-randomness", editor.save(source).Images(), batch_size=4)
    fixed = editor.save(source, fix=code_in(found)[0])
    options = {"worker_init_fn": fixed.worker_init_fn, **BATCHES}
    result = run(fixed.Images(), settings=TWO_EPOCHS, **options)
    images = values_of(result)
    assert all(sorted(image) == [0, 1, 2, 3] for image in images)
    # All four corners come first at times, so the two flips are still independent.
    assert {image[0] for image in images} == {0, 1, 2, 3}
    assert result.steps[0::2] != result.steps[1::2] and images[:64] != images[64:]


PREPARED = """
    from accelerate import Accelerator
    from accelerate.data_loader import prepare_data_loader

    {dataset}

    worker_init_fn = None
    # IN_MODULE

    def one_process():
        loader = DataLoader(Records(), batch_size=4, worker_init_fn=worker_init_fn)
        return Accelerator(cpu=True).prepare(loader)

    def first_of_two():
        loader = DataLoader(Records(), batch_size=4, worker_init_fn=worker_init_fn)
        return prepare_data_loader(loader, num_processes=2, process_index=0)
"""
INDEXED = """
    class Records(Dataset):
        def __init__(self):
            self.rng, self.shift = np.random.default_rng(0), 0.0

        def __len__(self):
            return 64

        def __getitem__(self, index):
            return index + {}

        # IN_CLASS
"""
STREAM = """
    class Records(IterableDataset):
        def __init__(self):
            # accelerate's wrapper seeds an attribute of this name alike in every worker.
            self.generator, self.shift = torch.Generator(), 0.0

        def noise(self):
            return torch.rand((), generator=self.generator, dtype=torch.float64).item() / 2

        def __iter__(self):
            records = range(64)
            start, step = share()
            # IN_ITER
            {}

        # IN_CLASS
"""


def prepared(dataset):
    pytest.importorskip("accelerate")
    return PREPARED.format(dataset=dataset)


@pytest.mark.parametrize(
    ("dataset", "place"),
    [
        (INDEXED.format("self.rng.random() / 2"), "in_module"),
        (STREAM.format("return (n + self.noise() for n in records[start::step])"), "in_iter"),
    ],
    ids=["indexed", "stream"],
)
def test_seeding_through_accelerate(run, find, editor, dataset, place):
    source = prepared(dataset)
    found = find("duplicate-randomness", editor.save(source).first_of_two)
    fixed = editor.save(source, **{place: code_in(found)[0]})
    # The same code must serve however many processes there are.
    result = run(fixed.one_process, settings=PERSISTENT, step=as_list)
    assert_fresh_noise(result, 64)
    values = values_of(run(fixed.first_of_two, settings=PERSISTENT, step=as_list))
    assert len({round(value % 1, 11) for value in values}) == len(values) == 64
    assert len({int(value) for value in values}) == 32


def set_shift(loader, epoch):
    dataset = loader.dataset
    getattr(dataset, "dataset", dataset).shift = epoch / 4


@pytest.mark.parametrize(
    ("prepare", "dataset"),
    [
        ("one_process", INDEXED.format("self.shift")),
        ("first_of_two", STREAM.format("return (n + self.shift for n in records[start::step])")),
    ],
    ids=["indexed", "stream"],
)
def test_shared_state_through_accelerate(run, find, editor, prepare, dataset):
    source, options = prepared(dataset), {"before_epoch": set_shift, "step": as_list}
    broken = getattr(editor.save(source), prepare)
    found = find("stale-worker-state", broken, settings=PERSISTENT, **options)
    assert "Add this to Records" in found.text
    fixed = getattr(editor.save(source, in_class=code_in(found)[0]), prepare)
    values = values_of(run(fixed, settings=PERSISTENT, **options))
    assert values == values_of(run(broken, settings=TWO_EPOCHS, **options))
    assert {value % 1 for value in values} == {0, 0.25}


@pytest.mark.parametrize("prepare", ["one_process", "first_of_two"])
def test_sharding_through_accelerate(run, find, editor, prepare):
    broken = editor.save(prepared(STREAM.format("yield from records")))
    found = find("duplicate-samples", getattr(broken, prepare))
    fixed = editor.save(prepared(STREAM.format("")), in_iter=code_in(found)[0])
    values = values_of(run(getattr(fixed, prepare), step=as_list))
    assert len(set(values)) == len(values) == {"one_process": 64, "first_of_two": 32}[prepare]
