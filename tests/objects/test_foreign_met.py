"""Loaders that are not torch's, met in a script, a watched command or an audited test."""

import json
import sys

import pytest

PLUGIN = "from pooled import pytest_dataloader_adapt, pytest_dataloader_loader_classes"
SCRIPT = """
import gc, os, sys, time, torch, weakref
from pooled import Pooled, Stepped, Steps

def raises(row):
    return 1 / (row - 5)

def dies(row):
    return os.abort() if row == 5 else row

if __name__ == "__main__":
    loader = {loader}
    for epoch in range(3):
        rows = iter(loader)
        if type(loader) is Stepped:
            assert isinstance(rows, Steps) and rows.given == 0
        print(sum(rows))
    gone = weakref.ref(loader)
    del loader, rows
    assert gone() is None
"""


def test_a_scripts_loader_of_a_named_class_is_checked(project):
    loaders = {
        "sound": "Stepped()",
        "repeats": "Pooled(shares=[range(24)] * 2)",
        "raises": "Stepped(raises)",
        "dies": "Pooled(dies)",
    }
    for name, loader in loaders.items():
        project.write(SCRIPT.format(loader=loader), f"{name}.py")
    project.write(PLUGIN, "conftest.py")
    project.tests(f"""
        @pytest.mark.parametrize("name", {list(loaders)})
        def test_it(dl, name):
            dl.script(name + ".py")

        @pytest.mark.dataloader(batches=5, workers=3)
        def test_cut(dl):
            assert dl.script("sound.py").batches == 5
    """)
    project.pytest("--dl-start=fork", looks=True).assert_outcomes(passed=2, failed=3)
    codes = [[found["code"] for found in run["findings"]] for run in project.runs]
    assert codes == [[], ["duplicate-samples"], ["dataset-error"], ["worker-crash"], []]
    assert project.runs[-1]["cell"]["workers"] == 3


def test_an_audit_checks_it_once_and_leaves_it_as_it_was(project):
    project.write(PLUGIN, "conftest.py")
    project.tests("""
        from pooled import Stepped

        @pytest.mark.parametrize("again", range(2))
        def test_it(again):
            assert len(list(Stepped(shares=[range(24)] * 2))) == 48
    """)
    assert project.pytest("--dl-audit", "--dl-start=fork").parseoutcomes()["passed"] == 2
    (run,) = project.runs
    assert run["findings"][0]["code"] == "duplicate-samples" and "test_it.py:" in run["built_at"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loader", "code"),
    [
        ("Stepped()", None),
        ("Pooled()", None),
        ("Stepped(raises, workers=0)", "dataset-error"),
        ("Pooled(dies)", "worker-crash"),
    ],
)
def test_watch_sees_a_class_that_an_installed_package_names(project, monkeypatch, loader, code):
    project.write("Name: pools\nVersion: 1", "site/pools-1.dist-info/METADATA")
    project.write("[pytest_dataloader]\npools = pooled", "site/pools-1.dist-info/entry_points.txt")
    monkeypatch.setenv("PYTHONPATH", str(project.path / "site"), prepend=":")
    script = project.write(SCRIPT.format(loader=loader), "train.py")
    # The loop would wait for ever for a process that has died.
    alarm = "import signal; signal.alarm(5)\n" if code == "worker-crash" else ""
    script.write_text(script.read_text().replace("    for epoch", f"    {alarm}\n    for epoch"))
    watch = "-m", "pytest_dataloader", "watch", "--json=runs.json", "--stall=2", "--"
    done = project.pytester.run(sys.executable, *watch, sys.executable, script)
    (run,) = json.loads((project.path / "runs.json").read_text())["runs"]
    assert {found["code"] for found in run["findings"]} == {code} - {None}
    if not code:
        assert (done.ret, done.outlines, run["batches"]) == (0, ["552"] * 3, 72)


@pytest.mark.slow
def test_a_script_may_ask_its_nodes_for_their_state(project):
    pytest.importorskip("torchdata")
    project.write(
        """
        import torchdata.nodes as tn

        node = tn.ParallelMapper(tn.IterableWrapper(range(24)), float, num_workers=2)
        loader = tn.Loader(tn.Batcher(node, batch_size=4))
        loader.load_state_dict(loader.state_dict())
        assert sum(map(sum, loader)) == 276
        """,
        "train.py",
    )
    project.tests("def test_it(dl): assert dl.script('train.py').batches == 6")
    project.pytest("--dl-start=main").assert_outcomes(passed=1)
