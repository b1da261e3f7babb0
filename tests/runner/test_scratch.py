"""A checked script changes none of the user's files, whatever the system allows."""

import contextlib
import hashlib
import importlib.util
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest
import torch

from pytest_dataloader import UsageError
from pytest_dataloader.features.script import confinement, scratch
from pytest_dataloader.system.shm import tmpfs

pytestmark = pytest.mark.dataloader(start="main")
slow = pytest.mark.slow

TESTS = Path(__file__).parents[1]
HEAD = """
import os, pathlib, shutil, sqlite3, subprocess, sys, tempfile, torch
from torch.utils.data import DataLoader

def train(data=range(8), **options):
    for batch in DataLoader(data, **options):
        pass
"""


def state_of(*folders):
    """Each entry's mode, and what it holds."""
    state = {}
    for path in (each for folder in folders for each in folder.rglob("*")):
        held = hashlib.sha256(path.read_bytes()).digest() if path.is_file() else None
        state[path] = path.lstat().st_mode, held
    return state


class Machine:
    """A project, a home folder, a temporary folder, and a third folder that is in none of them."""

    def __init__(self, top):
        self.folders = [top / name for name in ("project", "home", "temp", "third")]
        self.project, self.home, self.temp, self.third = self.folders
        for folder in self.folders:
            folder.mkdir()
            (folder / "old.pt").write_text("trained for a week")
        self.variables = {"HOME": self.home, "TMPDIR": self.temp, "PYTHONDONTWRITEBYTECODE": 1}

    def script(self, body):
        path = self.project / "train.py"
        path.write_text(f"{HEAD}\nTHIRD = {str(self.third)!r}\n{textwrap.dedent(body)}")
        return path

    @contextlib.contextmanager
    def unchanged(self):
        before = state_of(*self.folders)
        yield
        assert state_of(*self.folders) == before

    def run(self, system, *words):
        variables = {name: str(value) for name, value in self.variables.items()}
        with self.unchanged():
            return subprocess.run(
                [sys.executable, TESTS / "restricted.py", system, sys.executable, *words],
                cwd=self.project,
                env={**os.environ, **variables},
                capture_output=True,
                text=True,
            )

    def command(self, system, *words):
        done = self.run(system, "-m", "pytest_dataloader", words[0], "--json", *words[1:])
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads(done.stdout)


@pytest.fixture
def machine(can_mount, monkeypatch):
    if not confinement.landlock_version():
        pytest.skip("this system has no Landlock")
    # pytest's own folders have paths that are too long for a run's sockets.
    with tempfile.TemporaryDirectory() as top, monkeypatch.context() as patch:
        made = Machine(Path(top))
        for name in ("XDG_CACHE_HOME", "HF_HOME", "TORCH_HOME"):
            patch.delenv(name, raising=False)
        for name, value in made.variables.items():
            patch.setenv(name, str(value))
        patch.setattr(tempfile, "tempdir", str(made.temp))
        patch.chdir(made.project)
        yield made


@pytest.fixture(params=["overlay", "shadow"])
def layer(request, machine, monkeypatch):
    if request.param == "shadow":
        monkeypatch.setattr(tmpfs, "obstacle", lambda: "mounting is forbidden")
    return request.param


WRITES_EVERYWHERE = """
    import h5py

    def write_in(folder):
        folder = pathlib.Path(folder)
        torch.save(1, folder / "old.pt")
        (folder / "run").mkdir(exist_ok=True)
        h5py.File(folder / "run" / f"{os.getpid()}.h5", "w").close()
        sqlite3.connect(folder / "runs.db").execute("create table if not exists runs(loss)")
        subprocess.run(["touch", folder / "by-a-command"], check=True)

    class Cached:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            pathlib.Path(f"cache-{index}").touch()
            return index

    if __name__ == "__main__":
        for folder in ".", pathlib.Path(__file__).resolve().parent, pathlib.Path.home():
            write_in(folder)
        write_in(tempfile.gettempdir())
        train(Cached(), num_workers=1)
        pathlib.Path("notes.txt").unlink(missing_ok=True)
        train()
        write_in(THIRD)
"""
ENTRIES = {
    "script": ["script", "--start=spawn"],
    "size": ["size", "--start=fork", "--script"],
    "torchrun": ["script", "--start=main", "--nproc-per-node=2"],
}


@slow
@pytest.mark.parametrize("system", ["root", "user", "no-mounts"])
@pytest.mark.parametrize("entry", ENTRIES)
def test_a_checked_script_changes_no_file(machine, system, entry):
    pytest.importorskip("h5py")
    machine.script(WRITES_EVERYWHERE)
    (machine.project / "notes.txt").touch()
    said = machine.command(system, *ENTRIES[entry], "train.py")
    for run in said.get("runs", [said]):
        assert [each["batches"] for each in run["loaders"]] == [4, 8]
        expected = {"old.pt", "notes.txt", "runs.db", "cache-3", str(machine.home / "old.pt")}
        assert expected <= set(run["dropped"])
        if system == "no-mounts":
            assert f"it would write {machine.third}/old.pt" in run["stopped"]
        else:
            assert str(machine.third / "old.pt") in run["dropped"]


@slow
@pytest.mark.parametrize("system", ["root", "user", "no-mounts", "no-landlock"])
def test_a_test_of_a_script_changes_no_file(machine, system):
    pytest.importorskip("h5py")
    machine.script(WRITES_EVERYWHERE)
    (machine.project / "test_it.py").write_text(
        "def test_it(dl):\n    assert 'old.pt' in dl.script('train.py').dropped"
    )
    done = machine.run(system, "-m", "pytest", "-p", "no:cacheprovider", "--dl-start=fork")
    assert done.returncode == 0, done.stdout


@slow
@pytest.mark.parametrize("system", ["root", "user", "no-mounts"])
def test_lightning_keeps_its_checkpoints_and_logs(machine, system):
    if not importlib.util.find_spec("lightning"):
        pytest.skip("lightning is not installed")
    machine.script("""
        import lightning
        from lightning.pytorch import callbacks, loggers

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1, 1)

            def training_step(self, batch):
                self.log("loss", loss := self.layer(batch).sum())
                return loss

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)

        saver = callbacks.ModelCheckpoint("saved", "best", enable_version_counter=False)
        logger = loggers.CSVLogger(os.path.expanduser("~/logs"))
        trainer = lightning.Trainer(
            max_epochs=2, callbacks=saver, logger=logger, log_every_n_steps=1
        )
        trainer.fit(Model(), DataLoader(torch.ones(8, 1)))
    """)
    (machine.project / "saved").mkdir()
    (machine.project / "saved" / "best.ckpt").write_text("trained for a week")
    (run,) = machine.command(system, "script", "--start=main", "train.py")["runs"]
    assert run["batches"] == 16 and "saved/best.ckpt" in run["dropped"]
    assert any(path.endswith("metrics.csv") for path in run["dropped"])


@slow
def test_a_system_that_cannot_protect_files_is_refused(machine):
    machine.script("train(); torch.save(1, 'old.pt')")
    done = machine.run("neither", "-m", "pytest_dataloader", "script", "train.py")
    assert done.returncode == 2 and "set writes=keep" in done.stderr


@slow
@pytest.mark.parametrize("user", ["root", "user"])
def test_a_mount_beneath_the_project_is_seen_and_protected(machine, user):
    machine.script("train(open('data/rows').read()); open('data/rows', 'w').close()")
    (machine.project / "data").mkdir()
    (machine.third / "rows").write_text("abc")
    inner = f"{sys.executable} {TESTS / 'restricted.py'} {user} {sys.executable}"
    shell = f"mount --bind ../third data && {inner} -m pytest_dataloader script --json --start=main"
    code = f"import os; os.execvp('unshare', ['unshare', '-m', 'sh', '-c', '{shell} train.py'])"
    (run,) = json.loads(machine.run("root", "-c", code).stdout)["runs"]
    assert (run["batches"], run["dropped"], run["stopped"]) == (3, ["data/rows"], None)


@pytest.mark.dataloader(writes="keep")
def test_keep_lets_it_write(dl, machine):
    assert dl.script(machine.script("train(); torch.save(1, 'old.pt')")).dropped == []
    assert (machine.project / "old.pt").read_bytes().startswith(b"PK")


@pytest.mark.parametrize(
    "writing",
    [
        "torch.save(1, 'large.pt')",
        pytest.param(
            "torch.jit.script(torch.nn.ReLU()).save('large.pt')",
            marks=pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="no TorchScript"),
        ),
        "torch.save(1, 'link/old.pt')",
        "torch.save(1, sys.argv[1].removeprefix('--to='))",
        "torch.save(1, '../third/old.pt')",
        "os.replace(tempfile.mkstemp()[1], 'large.pt')",
        "os.rename('folder', 'moved')",
        "shutil.rmtree('folder')",
        "subprocess.run('echo > large.pt', shell=True, check=True)",
        "os.chmod('folder', 0o500); os.chmod('old.pt', 0o400)",
    ],
)
def test_the_script_goes_on_past_each_kind_of_write(dl, machine, layer, writing):
    (machine.project / "large.pt").write_bytes(bytes(2**21))
    (machine.project / "link").symlink_to(machine.third)
    (machine.project / "folder").mkdir()
    (machine.project / "folder" / "file").touch()
    script = machine.script(f"{writing}\ntrain()")
    with machine.unchanged():
        result = dl.script(script, f"--to={machine.third / 'old.pt'}")
    assert (result.batches, result.stopped) == (8, None)


@pytest.mark.parametrize("layer", ["shadow"], indirect=True)
@pytest.mark.parametrize(
    "writing",
    [
        "open(os.path.join(THIRD, 'old.pt'), 'w')",
        "torch.save(1, os.path.join(THIRD, 'old.pt'))",
        "sqlite3.connect(THIRD + '/runs.db')",
        "subprocess.run(['rm', THIRD + '/old.pt'], check=True)",
    ],
)
def test_a_denied_write_is_no_finding(dl, machine, layer, writing):
    script = machine.script(f"{writing}\ntrain()")
    with machine.unchanged(), pytest.raises(UsageError, match=f"{machine.third}.*writes=keep"):
        dl.script(script)
    machine.script(f"later = DataLoader('ab')\ntrain()\n{writing}")
    with machine.unchanged():
        result = dl.script(script)
    assert result.stopped.startswith("the script was stopped at train.py:12, where it would write")
    assert ["writes=keep" in result.caveats[0], "train.py:10" in result.caveats[1]] == [True] * 2


@pytest.mark.dataloader(start="fork")
def test_a_real_lack_of_rights_is_still_a_finding(dl, machine, layer):
    script = machine.script("""
        class Forbidden(list):
            def __getitem__(self, index):
                raise PermissionError(f"Permission denied: s3://bucket/{index}")

        train(Forbidden("ab"), num_workers=1)
    """)
    with dl.finds("dataset-error", match="\n  train.py:13 in __getitem__"):
        dl.script(script)


DOWNLOADS = """
    if not os.path.exists("data"):
        with open(os.path.expanduser("~/.cache/downloads"), "a") as log:
            log.write("x")
        os.mkdir("data")
        pathlib.Path("data/rows").write_text("abcdefgh")
    assert not any(map(os.path.exists, ["features", "log", "last"]))
    os.mkdir("features")
    pathlib.Path("features/meta").touch()
    log = open("log", "w")
    train(pathlib.Path("data/rows").read_text(), num_workers=1)
    pathlib.Path("features/0").touch()
    pathlib.Path("last").touch()
"""


@pytest.mark.dataloader(start="fork")
def test_later_runs_get_only_what_was_finished_before_the_first_batch(dl, machine, layer):
    result = dl.script(machine.script(DOWNLOADS))
    assert result.caveats == [] and "data/rows" in result.dropped
    assert (machine.home / ".cache" / "downloads").read_text() == "x"
    assert sorted(os.listdir()) == ["old.pt", "train.py"]


@pytest.mark.dataloader(start="fork")
def test_a_script_that_wants_a_new_output_folder_gets_one_in_each_run(dl, machine, layer):
    body = "os.mkdir('out'); open('out/options', 'w').close(); train(num_workers=1)"
    assert dl.script(machine.script(body)).caveats == []


def test_a_large_folder_can_be_searched(dl, machine, layer):
    (machine.project / "images").mkdir()
    for number in range(600):
        (machine.project / "images" / f"{number}.png").touch()
    body = "train([path.name for path in pathlib.Path().rglob('*.png')], batch_size=100)"
    assert dl.script(machine.script(body)).batches == 6


def test_a_server_in_the_temporary_folder_can_be_reached(dl, machine, layer):
    address = str(machine.temp / "db.sock")
    with socket.create_server(address, family=socket.AF_UNIX):
        body = f"import socket; socket.socket(socket.AF_UNIX).connect({address!r}); train()"
        assert dl.script(machine.script(body)).batches == 8


def test_a_cache_variable_does_not_expose_the_project(dl, machine, layer, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", ".")
    script = machine.script("train(); torch.save(1, os.path.abspath('old.pt'))")
    with machine.unchanged():
        assert dl.script(script).dropped == ["old.pt"]


def test_the_layer_has_a_limit(dl, machine, layer, monkeypatch):
    monkeypatch.setattr(scratch, "_MOST_BYTES", 2**20)
    # Other programs may be freeing room on the same disk.
    body = "with open('huge', 'wb') as file:\n    for _ in range(10**4):\n        "
    body += "file.write(bytes(2**18)); __import__('time').sleep(0.002)"
    with pytest.raises(UsageError, match=r"over 1 MiB of files, the largest being .*/huge"):
        dl.script(machine.script(body))


def test_a_finding_names_the_real_files(dl, machine, layer):
    with dl.finds("source-error", match=rf"(?s) train.py:10 in .*'{machine.project}/absent'"):
        dl.script(machine.script("open(os.path.abspath('absent'))"))


def test_a_vanished_temporary_folder_is_named(dl, machine):
    def clean(batch):
        shutil.rmtree(machine.temp)

    with pytest.raises(UsageError, match=f"the temporary folder {machine.temp}.* has vanished"):
        dl.check(range(4), step=clean)
    with pytest.raises(UsageError, match=f"the temporary folder {machine.temp} has vanished"):
        dl.check(range(4))


@slow
def test_a_full_temporary_folder_is_named(machine):
    (machine.project / "data.py").write_text(
        "import os\ndef build():\n    os.system('cat /dev/zero > $TMPDIR/x')\n    return range(4)"
    )
    shell = "mount -t tmpfs -o size=8m x $TMPDIR; "
    shell += f"{sys.executable} -m pytest_dataloader check --start=fork data.py:build"
    code = f"import os; os.execvp('unshare', ['unshare', '-m', 'sh', '-c', {shell!r}])"
    done = machine.run("root", "-c", code)
    assert done.returncode == 2 and f"folder {machine.temp} is full" in done.stderr
