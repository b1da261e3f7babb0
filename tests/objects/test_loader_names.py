import pytest

from pytest_dataloader.objects.loaders.sources import purpose_of, stages_of


@pytest.mark.parametrize(
    ("purpose", "labels"),
    [
        (
            "validate",
            "val val[0] valid Validation valLoader coco_val2017 dev-clean loaders['eval']",
        ),
        ("test", "test testset ood_test test['a']"),
        ("predict", "predict predictions"),
        ("train", "values device0 dev0 std_dev testimonials predictors evaluator val_and_train"),
    ],
)
def test_only_whole_words_tell_what_a_loader_is_for(purpose, labels):
    assert {purpose_of(label) for label in labels.split()} == {purpose}


def test_only_a_test_loader_runs_after_the_others():
    stages = stages_of({"test": 1, "testimonials": 2, "val": 3})
    assert [[part.label for part in stage] for stage in stages] == [
        ["testimonials", "val"],
        ["test"],
    ]
