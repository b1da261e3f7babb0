import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_dataloader.features.repro import layout
from pytest_dataloader.features.repro.shrink import minimal

EXAMPLES = Path(__file__).parents[2] / "examples"
slow = pytest.mark.slow


@given(
    st.integers(1, 300).flatmap(
        lambda n: st.tuples(st.just(n), st.sets(st.integers(0, n - 1), min_size=1, max_size=4))
    )
)
def test_the_shrinker_keeps_exactly_what_is_needed(problem):
    length, needed = problem
    assert minimal(range(length), lambda rest: needed <= set(rest)) == sorted(needed)


@given(st.integers(1, 40), st.integers())
def test_the_shrinkers_result_holds_and_is_minimal_for_any_predicate(length, seed):
    def holds(items):
        return len(items) == length or random.Random(f"{seed}{items}").random() < 0.4

    kept = minimal(list(range(length)), holds)
    assert holds(kept) and kept == sorted(kept)
    assert len(kept) == 1 or not any(holds(kept[:n] + kept[n + 1 :]) for n in range(len(kept)))


@given(st.text(st.sampled_from("\"'\\{}ax")))
def test_any_message_stays_inside_the_docstring(text):
    assert eval(layout.docstring([text])) == f"{text}\n"


def reproducers(project, source, *options):
    project.tests(source)
    project.pytest("--dl-repro=out", "--dl-spawn=warm", *options)
    found = [each["reproducer"] for run in project.runs for each in run["findings"]]
    assert found and all(each["verified"] for each in found), found
    return found


def text_of(project, reproducer):
    return (project.path / reproducer["path"]).read_text()


def status(project, reproducer, *args):
    command = [sys.executable, project.path / reproducer["path"], *args]
    return subprocess.run(command, env={**os.environ, "PYTHONPATH": ""}, check=False).returncode


@pytest.mark.slow
def test_one_bad_record_in_100000(project):
    first, *others = reproducers(
        project,
        """
        class Prices(Dataset):
            def __init__(self):
                self.rows = ["1.5"] * 100_000
                self.rows[73_412] = "4,5"
                self.password, self.notes = "swordfish", ["unused"]
                self.root = os.path.expanduser("~/prices")

            def __len__(self):
                return len(self.rows)

            def __getitem__(self, index):
                assert self.password and self.root
                return float(self.rows[index])

        def test_it(dl):
            dl.check(Prices(), batch_size=128, collate_fn=list, worker_init_fn=abs)
        """,
        *("-n", "2", "--dl-start=main,fork,spawn"),
    )
    assert others == [first] * 2 and len(list((project.path / "out").iterdir())) == 2
    text = text_of(project, first)
    assert "DataLoader(dataset, batch_sampler=[[73412]], num_workers=workers)" in text
    assert "dataset.rows = {73412: '4,5'}" in text and "dataset.notes" not in text
    report = (project.path / first["path"]).with_suffix(".md").read_text()
    assert "torch" in report and "python repro_it_dataset_error_" in report
    for private in ("swordfish", os.path.expanduser("~") + os.sep, "import pytest"):
        assert private not in text + report


@pytest.mark.slow
def test_a_fault_that_needs_two_samples_keeps_both(project):
    (made,) = reproducers(
        project,
        """
        def merge(rows):
            assert not {70, 101} <= set(rows), "these clash"

        def test_it(dl):
            dl.check(range(200), batch_size=64, collate_fn=merge)
        """,
        "--dl-start=fork",
    )
    assert "batch_sampler=[[70, 101]]" in text_of(project, made)
    (project.path / made["path"]).write_text(text_of(project, made).replace("{70,", "{0,"))
    assert status(project, made) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "start", "kind"),
    [
        ("Blocks(), batch_size=4", "fork", "synthetic"),
        pytest.param("Numbers(), collate_fn=lambda rows: rows", "spawn", "standalone", marks=slow),
        ("Stream(sharded=False)", "fork", "standalone"),
        pytest.param("Noisy(), batch_size=4", "fork", "standalone", marks=slow),
        ("lambda: Numbers(at=3, fault=segfault)", "fork", "standalone"),
    ],
)
def test_kinds_of_fault(project, can_mount, call, start, kind):
    source = f"def test_it(dl): dl.check({call})"
    (made,) = reproducers(project, source, f"--dl-start={start}", "--dl-shm=8M")
    assert made["kind"] == kind and status(project, made) != 0
    assert ("Blocks" in text_of(project, made)) is False


@pytest.mark.slow
def test_the_project_kind_is_the_last_resort(project):
    project.write("globals()['LIMIT'] = 3\ndef check(row): assert row[0] < LIMIT", "made_up.py")
    source = "import made_up\ndef test_it(dl): dl.check(range(9), collate_fn=made_up.check)"
    (made,) = reproducers(project, source, "--dl-start=main")
    assert made["kind"] == "project" and "from made_up import check" in text_of(project, made)


@slow
def test_a_flaky_fault_says_how_often(project):
    project.tests("""
        def every_other_run():
            with open("runs", "a") as runs:
                runs.write("x")
                assert runs.tell() % 2 == 0, "unlucky"
            return torch.tensor([0, 0])

        def test_it(dl):
            dl.check(Numbers(at=0, fault=every_other_run))
    """)
    project.pytest("--dl-repro=out", "--dl-start=main")
    assert " of 10 runs" in project.runs[0]["findings"][0]["reproducer"]["note"]


@slow
def test_a_script_that_does_not_fail_is_not_verified(project):
    project.tests("""
        def under_pytest():
            import sys
            assert "pytest" not in sys.modules
            return torch.tensor([0, 0])

        def test_it(dl):
            dl.check(Numbers(at=0, fault=under_pytest))
    """)
    result = project.pytest("--dl-repro=out", "--dl-start=main")
    result.stdout.fnmatch_lines(["Reproducer: out/*.py (not verified; it did not fail)"])


@slow
def test_a_message_of_2_mb_verifies_and_the_verdict_comes_first(project):
    project.tests("""
        def wordy():
            raise ValueError("bad record: " + "lorem ipsum, " * 160_000)

        def test_it(dl):
            dl.check(Numbers(at=3, fault=wordy))
    """)
    result = project.pytest("--dl-repro=out", "--dl-start=fork")
    result.stdout.fnmatch_lines(
        ["*raised ValueError*; writing a reproducer", "Reproducer: * (standalone, verified)"]
    )
    assert all(file.stat().st_size < 20_000 for file in (project.path / "out").iterdir())


@slow
@pytest.mark.parametrize(
    ("hooks", "sign"),
    [
        ("each_sample=is_small, sample_id=str", "assert sample[0] < 5"),
        ("each_sample=lambda sample: sample[0] < 5", "lambda sample: sample[0] < 5"),
        ("sample_id=is_small, batch_size=None", "sample_id(sample)"),
    ],
)
def test_a_fault_of_a_hook_is_reproduced_with_that_hook(project, hooks, sign):
    source = f"""
        def is_small(sample):
            assert sample[0] < 5

        def test_it(dl):
            dl.check(Numbers(), {hooks})
    """
    (made,) = reproducers(project, source, "--dl-start=fork")
    text = text_of(project, made)
    assert sign in text and ("sample_id(" in text) != ("each_sample(" in text)
    assert "AssertionError: assert " not in text
    (project.path / made["path"]).write_text(text.replace("< 5", "< 50"))
    assert status(project, made) == 0


@slow
def test_repeats_that_only_ids_show_are_reproduced_with_sample_id(project):
    source = """
        class Jittered(IterableDataset):
            def __iter__(self):
                return (number + torch.rand(1) / 2 for number in range(24))

        def test_it(dl):
            dl.check(Jittered(), sample_id=lambda sample: int(sample))
    """
    (made,) = reproducers(project, source, "--dl-start=fork")
    assert status(project, made) != 0 and status(project, made, "--workers", "1") == 0


@slow
def test_a_target_keeps_its_arguments(project):
    source = """
        def build(rows: int, split):
            raise LookupError(f"no split {split} of {rows + 1} rows")
    """
    project.write(source, "train.py")
    command = [sys.executable, "-m", "pytest_dataloader", "check", "train.py:build", "--repro=out"]
    result = project.pytester.run(*command, "--arg", "rows=7", "--arg", "split=val", "--start=main")
    result.stdout.fnmatch_lines(["*Reproducer: * (standalone, verified)"])
    (script,) = (project.path / "out").glob("*.py")
    assert "build(rows=7, split='val')" in script.read_text()


def test_the_example_reproducer_is_current(project):
    for name in ("customers.py", "test_customers.py"):
        project.write((EXAMPLES / name).read_text(), name)
    project.pytest("--dl-repro=out", "--dl-start=main,fork").assert_outcomes(passed=4)
    (fresh,) = (project.path / "out").glob("*.py")
    stored = EXAMPLES / "reproducer" / fresh.name
    assert stored.read_text() == fresh.read_text()
    steps = fresh.with_suffix(".md").read_text().split("## ")[1]
    assert steps in stored.with_suffix(".md").read_text()


@slow
def test_cuda_behind_a_question_fails_with_no_gpu_too(project):
    source = """
        def to_best_device(rows):
            return torch.tensor(rows, device="cuda" if torch.cuda.is_available() else "cpu")

        def test_it(dl):
            dl.check(range(8), collate_fn=to_best_device)
    """
    (made,) = reproducers(project, source, "--dl-start=spawn", "--dl-cuda=simulate")
    (project.path / made["path"]).write_text(
        text_of(project, made).replace('"cuda" if', '"cpu" if')
    )
    assert status(project, made) == 0
