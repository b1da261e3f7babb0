"""Reproducers that start their own ranks."""

import subprocess
import sys

import pytest

SOURCES = """
    import torch.distributed as dist
    from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

    class Rows:
        def __init__(self, rows, fault=None):
            self.rows, self.fault = list(rows), fault

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, index):
            if self.fault and index == 3:
                self.fault()
            return self.rows[index], torch.rand(2)

    class Stream(IterableDataset):
        def __iter__(self):
            worker, workers = share()
            return iter(range(64)[worker::workers])

    def own(length):
        return range(dist.get_rank(), length, dist.get_world_size())

    def sampled(dataset):
        return DataLoader(dataset, 4, sampler=DistributedSampler(dataset))

    def uneven():
        return DataLoader(Rows(own(33)), 4)

    def frozen():
        return sampled(Rows(range(32)))

    def unsplit():
        return DataLoader(Rows(range(32)), 4, shuffle=True)

    def unsplit_and_long():
        return DataLoader(Rows(range(8000)), 4, shuffle=True)

    def unsplit_stream():
        return DataLoader(Stream(), 4)

    def split_twice():
        return sampled(Rows(own(64)))

    def own_file():
        first = 100 * dist.get_rank()
        return sampled(Rows(range(first, first + 32)))

    def seeded_alike():
        torch.manual_seed(7)
        return sampled(Rows(range(48)))

    def fails_on_one_rank():
        return Rows(range(8), missing if dist.get_rank() == 1 else None)

    def skips_a_collective():
        return Rows(range(8), dist.barrier if dist.get_rank() == 0 else None)

    def fails_anywhere():
        return Rows(range(8), missing)
"""
SPLIT = "DataLoader(Rows(range(32)), 4, sampler=torch.utils.data.DistributedSampler(range(32)))"
slow = pytest.mark.slow


def reproducer_of(project, source, code, *options):
    project.tests(f"{SOURCES}\n    def test_it(dl):\n        dl.check({source})\n")
    project.pytest("--dl-world-size=2", "--dl-start=main", "--dl-repro=out", *options)
    ((found,),) = (run["findings"] for run in project.runs)
    assert found["code"] == code
    reproducer = found["reproducer"]
    assert (reproducer["kind"], reproducer["verified"]) == ("standalone", True), reproducer["note"]
    return project.path / reproducer["path"]


@pytest.mark.parametrize(
    ("source", "code", "options"),
    [
        ("uneven", "uneven-ranks", []),
        pytest.param("frozen", "frozen-shuffle", ["--dl-epochs=2"], marks=slow),
        pytest.param("unsplit_and_long", "duplicate-samples", ["--dl-batches=8"], marks=slow),
        pytest.param("unsplit_stream", "duplicate-samples", ["--dl-start=fork"], marks=slow),
        pytest.param("fails_on_one_rank", "dataset-error", [], marks=slow),
        pytest.param("skips_a_collective", "hang", ["--dl-stall=1"], marks=slow),
    ],
)
def test_a_fault_of_several_ranks_is_verified(project, source, code, options):
    assert "--nproc-per-node=2" in reproducer_of(project, source, code, *options).read_text()


@slow
@pytest.mark.parametrize(
    ("source", "code", "wrong", "right"),
    [
        ("unsplit", "duplicate-samples", "DataLoader(Rows(range(32)), 4, shuffle=True)", SPLIT),
        ("split_twice", "missing-samples", "own(64)", "range(64)"),
        ("own_file", "missing-samples", "100 * dist.get_rank()", "0"),
        ("seeded_alike", "duplicate-randomness", "torch.manual_seed(7)", "pass"),
    ],
)
def test_the_script_passes_once_its_fault_is_mended(project, source, code, wrong, right):
    script = reproducer_of(project, source, code)
    assert wrong in script.read_text()
    script.write_text(script.read_text().replace(wrong, right))
    subprocess.run([sys.executable, script], check=True, timeout=120)


@slow
def test_a_fault_that_needs_no_group_gets_a_script_with_none(project):
    assert "torchrun" not in reproducer_of(project, "fails_anywhere", "dataset-error").read_text()
