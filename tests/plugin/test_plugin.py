"""The plugin as users meet it, in a pytest process of its own."""

import os
import pty
import subprocess
import sys
from xml.etree import ElementTree

import pytest

MIXED = """
    class Loud(Numbers):
        def __getitem__(self, index):
            print("reading", index)
            os.write(2, b"\\xff raw\\n")
            return super().__getitem__(index)

    @pytest.mark.parametrize("at", [None, 2])
    class TestData:
        def test_loads(self, dl, at):
            dl.check(Loud(at=at, fault=missing), batch_size=2)

    @pytest.mark.dataloader(start="fork", workers=[1, 3], shm="2M")
    def test_marked(dl):
        dl.check(Numbers())
"""


@pytest.mark.parametrize(
    "options",
    [pytest.param([], marks=pytest.mark.slow), ["-n", "2", "-W", "error", "--strict-markers"]],
)
def test_a_mixed_suite(project, options):
    project.tests(MIXED)
    limits = "--dl-shm=8M", "--dl-ranks=2"
    result = project.pytest("--dl-start=main,fork", *limits, "--junitxml=j.xml", *options)
    result.assert_outcomes(passed=4, failed=2)
    result.stdout.fnmatch_lines(
        [
            "dataloader: torch 2.*, shm backend *, shm 8 MiB*",
            "dataset-error: dataset[[]2] raised FileNotFoundError*",
            "  *loaders.py:* in missing",
            "*Captured stdout call*",
            "*reading*",
            "*\\xff raw",
            "dataset-error: dataset[[]2] raised FileNotFoundError*",
            "The same as in TestData.test_loads[[]*-2], above*",
            "test_it.py::TestData::test_loads[[]2]  (shm limit 4 MiB per rank, 2 ranks, *)",
            "  main  dataset-error",
            "  fork  dataset-error  peak *",
            "4 loader runs ended as expected, highest peak * per rank (-v lists each)",
            "a marker overrides --dl-shm=8M in 1 test",
        ]
    )
    for words in (
        "in worker 1 (fork, 2 workers, ",
        "It fails with no workers too",
        "Debug it in this process:\n    pytest 'test_it.py::TestData::test_loads[main-2]' --pdb",
    ):
        assert words in result.stdout.str()
    assert "The same as" not in (project.path / "j.xml").read_text() + str(project.runs)
    assert "pytest_dataloader/" not in result.stdout.str()
    assert len({run["nodeid"] for run in project.runs}) == 6
    cases = ElementTree.parse(project.path / "j.xml").iter("testcase")
    properties = {
        c.get("name"): {p.get("name"): p.get("value") for p in c.iter("property")} for c in cases
    }
    assert properties["test_marked[fork-w3]"]["dl_shm_limit"] == str(2**20)
    assert properties["test_loads[fork-2]"]["dl_verdict"] == "dataset-error"

    again = project.pytest("--dl-start=main,fork", "--lf", "-s", "-v")
    again.assert_outcomes(failed=2)
    assert "reading" in again.stdout.str() and "Captured stdout" not in again.stdout.str()


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["prepend", "importlib"])
@pytest.mark.parametrize("spawn", ["cold", "warm"])
def test_datasets_in_test_files_and_conftests_reach_spawned_workers(project, mode, spawn):
    dataset = "class {}:\n    def __len__(self): return 2\n    def __getitem__(self, i): return i\n"
    for folder in ("a", "b"):
        fixture = "import pytest\n@pytest.fixture\ndef data(): return Shared()\n"
        project.write(dataset.format("Shared") + fixture, f"{folder}/conftest.py")
        test = "def test_it(dl, data):\n    data.own = Own()\n    dl.check(data)\n"
        project.write(dataset.format("Own") + test, f"{folder}/test_{folder}.py")
    options = f"--import-mode={mode}", f"--dl-spawn={spawn}", "--dl-start=spawn", "--dl-workers=1"
    project.pytest(*options).assert_outcomes(passed=2)


@pytest.mark.parametrize("method", ["signal", pytest.param("thread", marks=pytest.mark.slow)])
def test_a_hang_is_diagnosed_before_the_timeout(project, method):
    project.tests("def test_it(dl): dl.check(Numbers(at=1, fault=sleep))")
    result = project.pytest("--dl-start=fork", "--timeout=10", f"--timeout-method={method}")
    result.assert_outcomes(failed=1)
    assert project.runs[0]["findings"][0]["code"] == "hang"


@pytest.mark.slow
def test_pdb_stops_in_the_frame_that_raised(project):
    project.tests("""
        class Broken(Numbers):
            def __getitem__(self, index):
                clue = 6 * index
                return 1 / (7 - index)

        def test_it(dl):
            dl.check(Broken())
    """)
    command = [sys.executable, "-m", "pytest", "--pdb", "--dl-start=main"]
    project.pytester.run(*command, stdin=b"p clue\nq\n").stdout.fnmatch_lines(
        ["> *test_it.py(*)__getitem__()", "(Pdb) 42"]
    )


@pytest.mark.slow
def test_a_long_cell_shows_progress_on_a_terminal(project):
    project.tests("def test_it(dl): dl.check(range(4), step=lambda batch: time.sleep(1))")
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "pytest", "--dl-start=main"]
    subprocess.run(command, stdout=theirs, env={**os.environ, "TERM": "xterm"}, check=True)
    os.set_blocking(ours, False)
    shown = b""
    while b"passed" not in shown:
        shown += os.read(ours, 2**16)
    os.close(ours), os.close(theirs)
    assert b"[main: batch " in shown


def test_the_header_needs_no_option(project):
    project.write("def test_it(dl): pass")
    project.pytest("--collect-only").stdout.fnmatch_lines(["dataloader: torch 2.*, shm backend *"])


def test_a_run_that_gives_no_setting_does_not_build_them(project):
    project.write("""
        import sys
        def test_it():
            assert "pytest_dataloader.plugin" in sys.modules
            assert "pytest_dataloader.model.settings" not in sys.modules
    """)
    project.pytester.runpytest_subprocess().assert_outcomes(passed=1)


def test_a_run_without_dl_never_imports_torch(project):
    project.write("import sys\ndef test_it(): assert 'torch' not in sys.modules")
    result = project.pytester.runpytest_subprocess("--dl-shm=1G")
    result.assert_outcomes(passed=1)
    assert "verdict" not in result.stdout.str()


INI = "dl_start = Fork, SPAWN\ndl_workers = 1, 3\n"
TOML = 'dl_start = ["Fork", "SPAWN"]\ndl_workers = [1, 3]\n'


@pytest.mark.parametrize(
    ("file", "text", "options", "marker"),
    [
        ("pytest.ini", f"[pytest]\n{INI}", [], ""),
        ("tox.ini", f"[pytest]\n{INI}", [], ""),
        ("pyproject.toml", f"[tool.pytest.ini_options]\n{TOML}", [], ""),
        pytest.param(
            *("pyproject.toml", f"[tool.pytest]\n{TOML}", [], ""),
            marks=pytest.mark.skipif(pytest.version_tuple < (9,), reason="needs pytest 9"),
        ),
        (
            "tox.ini",
            "[pytest]\ndl_workers = 9",
            ["--dl-start=Fork, SPAWN", "--dl-workers=1, 3"],
            "",
        ),
        ("tox.ini", "[pytest]", ["--dl-workers=9"], "start='Fork, SPAWN', workers=[1, 3]"),
    ],
    ids=["pytest.ini", "tox.ini", "ini_options", "native-toml", "option", "marker"],
)
def test_values_read_the_same_everywhere(project, file, text, options, marker):
    project.write(text, file)
    project.write(f"import pytest\n@pytest.mark.dataloader({marker})\ndef test_it(dl): pass")
    lines = project.pytest("--collect-only", "-q", *options).outlines
    assert [line.partition("[")[2] for line in lines[:4]] == [
        "fork-w1]",
        "fork-w3]",
        "spawn-w1]",
        "spawn-w3]",
    ]


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--dl-shm=1,5G", "--dl-shm: '1,5G' is not a size*256M*"),
        ("--dl-start=fork,spwan", "*did you mean 'spawn'*"),
        ("--dl-html=.", "--dl-html: cannot write*"),
    ],
)
def test_a_bad_option_gets_one_line(project, option, words):
    result = project.pytest(option)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([f"ERROR: {words}"])
    assert len(result.stderr.str().strip().splitlines()) == 1


def test_a_bad_marker_or_source_fails_only_its_own_test(project):
    project.write("""
        import pytest

        @pytest.mark.dataloader(worker=2)
        def test_name(dl): pass

        @pytest.mark.dataloader(shm="1M")
        def test_stray(): pass

        def test_source(dl): dl.check("data/")

        def test_fine(): pass
    """)
    result = project.pytest("--dl-start=main")
    result.assert_outcomes(passed=1, failed=1, errors=2)
    result.stdout.fnmatch_lines(
        [
            "marker argument worker is not a setting; did you mean 'workers'*",
            "test_stray has a dataloader marker but does not use the dl fixture*",
            "the source is 'data/' (str); it must be a dataset*",
        ]
    )
    assert "pytest_dataloader/" not in result.stdout.str()


@pytest.mark.slow
@pytest.mark.parametrize("spawn", ["cold", "warm"])
def test_a_copy_in_the_working_folder_is_not_imported(project, spawn):
    project.write("raise SystemExit('the wrong copy')", "pytest_dataloader/__init__.py")
    project.write("def test_it(dl): dl.check([1, 2, 3])", "suite/test_it.py")
    command = "import sys; del sys.path[0]; import pytest; sys.exit(pytest.main())"
    options = "suite", "--dl-start=spawn", "--dl-workers=1", f"--dl-spawn={spawn}"
    assert subprocess.run([sys.executable, "-c", command, *options], check=False).returncode == 0


def test_the_cells_of_a_parametrized_test_share_its_reference(project):
    project.tests("""
        class Noted(Numbers):
            def __getitem__(self, index):
                if index == 0 and not torch.utils.data.get_worker_info():
                    with open("reads", "a") as file:
                        print(self.length, file=file)
                return super().__getitem__(index)

        @pytest.mark.parametrize("length", [4, 6])
        def test_it(dl, length):
            dl.check(Noted(length))
    """)
    project.pytest("--dl-start=fork", "--dl-workers=1,2").assert_outcomes(passed=4)
    assert (project.path / "reads").read_text().split() == ["4", "6"]
