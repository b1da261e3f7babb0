"""What the plugin puts in place of torch's and Python's own can be used as the original is."""

import inspect
import json
import multiprocessing
import os
import pickle
import subprocess
import sys
import types

import pytest
import torch
from loaders import Numbers
from torch.utils.data import DataLoader, Dataset, SequentialSampler, get_worker_info

from pytest_dataloader.model.origins import origin_of

MODULES = ("os", "sys", "subprocess", "threading", "traceback", "multiprocessing", "torch")


def is_ours(value):
    code = getattr(getattr(value, "func", value), "__code__", None)
    return isinstance(code, types.CodeType) and origin_of(code.co_filename) == "plugin"


def stand_ins():
    """Every function of ours that a module of torch or Python, or one of its classes, now holds."""
    modules = [each for name, each in list(sys.modules.items()) if name.startswith(MODULES)]
    classes = {v for m in modules for v in list(vars(m).values()) if issubclass(type(v), type)}
    for owner in (*modules, *classes):
        if not str(vars(owner).get("__module__")).startswith("pytest_dataloader"):
            for name, value in list(vars(owner).items()):
                value = value.__func__ if type(value) is staticmethod else value
                is_function = type(value) is types.FunctionType or "patches" in str(type(value))
                if is_function and is_ours(value):
                    yield owner, name, value


def differences(owner, name, stand_in):
    if not hasattr(stand_in, "__wrapped__"):
        yield "has no original"
        return
    original = inspect.unwrap(stand_in)
    if stand_in.__doc__ != original.__doc__ or stand_in.__name__ != original.__name__:
        yield "has another name or text"
    own = inspect.signature(getattr(stand_in, "func", stand_in), follow_wrapped=False)
    *named, args, kwargs = own.parameters.values()
    takes_all = (args.kind.name, kwargs.kind.name) == ("VAR_POSITIONAL", "VAR_KEYWORD")
    expected = list(inspect.signature(original).parameters) if named else []
    if not takes_all or [each.name for each in named] != expected[: len(named)]:
        yield f"takes {own}"
    if isinstance(owner, types.ModuleType):
        try:
            assert pickle.loads(pickle.dumps(stand_in)) is stand_in
        except pickle.PicklingError:
            yield "cannot be pickled"
        holders = [type("Holder", (), {"held": each})() for each in (stand_in, original)]
        if len({inspect.ismethod(each.held) for each in holders}) > 1:
            yield "binds differently"


class Auditing(Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return audit()


def audit():
    return json.dumps({f"{o.__name__}.{n}": list(differences(o, n, v)) for o, n, v in stand_ins()})


SCRIPT = """
import sys
sys.path.insert(0, {folder!r})
from test_stand_ins import Auditing, DataLoader, audit

(in_worker,) = DataLoader(Auditing(), batch_size=None, num_workers=1)
in_trainer = audit()
assert "os._exit" in in_trainer and "os._exit" in in_worker
import json
wrong = {{n: d for each in (in_worker, in_trainer) for n, d in json.loads(each).items() if d}}
assert not wrong, wrong
"""


@pytest.mark.slow
@pytest.mark.parametrize("words", [("watch", "--", sys.executable), ("script", "--start=fork")])
def test_a_scripts_stand_ins_cannot_be_told_from_the_originals(project, words):
    script = project.write(SCRIPT.format(folder=os.path.dirname(__file__)), "train.py")
    command = [sys.executable, "-m", "pytest_dataloader", *words, script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr


OWN_OBJECTS = """
import weakref
from loaders import Numbers
from torch.utils.data import DataLoader, dataloader

dataset, init = Numbers(), lambda worker: None
loader = DataLoader(dataset, num_workers=1, worker_init_fn=init, multiprocessing_context="fork")
before, iterator = dict(vars(loader)), iter(loader)
assert isinstance(iterator, dataloader._MultiProcessingDataLoaderIter)
list(iterator)
assert vars(loader) == before and not [name for name in before if name.startswith("_dataloader")]
kept = weakref.ref(dataset)
del dataset, loader, iterator, before
assert kept() is None
"""


@pytest.mark.slow
def test_a_checked_script_sees_its_own_objects(project):
    script = project.write(OWN_OBJECTS, "train.py")
    command = [sys.executable, "-m", "pytest_dataloader", "script", "--start=fork", script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr


def test_stand_ins_cannot_be_told_from_the_originals(run):
    settings = {"shm": "64M", "cuda": "simulate"}
    (batch,) = run(Auditing(), settings=settings, batch_size=None, keep=1).kept
    found = json.loads(batch)
    assert {"os._exit", "sys.excepthook", "BaseProcess.start", "Queue.put"} <= found.keys()
    assert {name: wrong for name, wrong in found.items() if wrong} == {}


def by_keyword():
    """Calls the functions that have stand-ins with the names of their own parameters."""
    queue = multiprocessing.get_context("fork").Queue()
    queue.put(obj=1, block=True, timeout=60)
    assert queue.get(block=True, timeout=60) == 1
    torch.manual_seed(seed=1)
    loader = DataLoader.__new__(DataLoader)
    DataLoader.__init__(self=loader, dataset=range(2))
    if not (pid := os.fork()):
        try:
            os._exit(status=3)
        finally:
            os._exit(4)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 3
    if not get_worker_info():
        process = multiprocessing.get_context("fork").Process(target=int)
        type(process).start(self=process)
        type(process).join(self=process, timeout=60)
        type(process).terminate(self=process)
    return torch.tensor([0, 1])


def test_arguments_may_be_given_by_name(run):
    result = run(Numbers(2, at=1, fault=by_keyword), step=lambda _: by_keyword())
    assert result.ok, result.findings[0].text


def test_an_exit_by_keyword_is_a_crash_and_no_error_of_the_record(find):
    found = find("worker-crash", Numbers(at=1, fault=lambda: os._exit(status=3)))
    assert "3" in found.text.splitlines()[0]


class Seeder:
    epoch = None

    def __call__(self, worker):
        assert self.epoch is not None


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_callbacks_see_the_loaders_own_attributes(run, start):
    def source():
        loader = DataLoader(Numbers(), 2, num_workers=2, worker_init_fn=Seeder())
        source.before = dict(vars(loader))
        return loader

    def before_epoch(loader, epoch):
        assert vars(loader).keys() - source.before.keys() <= {"_iterator"}
        assert type(loader.worker_init_fn) is Seeder and type(loader.sampler) is SequentialSampler
        assert loader.batch_sampler is source.before["batch_sampler"]
        context = loader.multiprocessing_context
        assert context is None or context is multiprocessing.get_context(start)
        loader.worker_init_fn.epoch = epoch

    result = run(source, start, {"epochs": 2}, before_epoch=before_epoch)
    assert result.ok and result.caveats == []
