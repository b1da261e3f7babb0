"""The fixes for errors, for what cannot be pickled, and for crashes, hangs and CUDA."""

import collections
import re

import pytest
import torch
from loaders import Numbers, segfault
from pasting import as_list, code_in, prose_of, values_of
from pasting import editor_fixture as editor_fixture
from torch.utils.data import Subset

from pytest_dataloader.features.script.source import CheckedScript

EIGHT = list(range(8))

RECORDS = """
    HERE = pathlib.Path(__file__).parent

    class Records(Dataset):
        def __init__(self):
            {init}

        def __len__(self):
            return 8

        def __getitem__(self, index):
            # FIX
            {read}

        # METHODS
"""


def records(read="return index", init="pass"):
    indented = {"read": read, "init": init}
    return RECORDS.format(**{k: v.replace("\n", "\n" + " " * 12) for k, v in indented.items()})


def test_a_bad_record_is_left_out(run, find, editor):
    dataset = editor.save(records("return index // (index != 3)")).Records()
    found = find("dataset-error", dataset)
    assert "leave out that record" in prose_of(found)
    rest = Subset(dataset, [n for n in EIGHT if n not in found.indices])
    assert values_of(run(rest, step=as_list)) == [0, 1, 2, 4, 5, 6, 7]


@pytest.mark.parametrize("call", ["os.mkdir(folder)", "os.makedirs(folder)"])
def test_workers_that_race_to_make_a_folder(run, find, editor, call):
    # Each waits until both have seen that the folder is missing.
    read = """\
folder = HERE / "cache"
if not folder.exists():
    (HERE / f"{{os.getpid()}}.seen").touch()
    while len(list(HERE.glob("*.seen"))) < 2:
        time.sleep(0.01)
    {}
return index"""
    found = find("dataset-error", editor.save(records(read.format(call))).Records())
    assert found.without_workers is False and "that record" not in prose_of(found)
    (editor.folder / "cache").rmdir()
    for mark in editor.folder.glob("*.seen"):
        mark.unlink()
    fixed = editor.save(records(read.format(code_in(found)[0])))
    assert values_of(run(fixed.Records(), step=as_list)) == EIGHT


def test_a_file_that_another_worker_has_half_written(run, find, editor):
    read = """\
path, data = HERE / "table", bytes(range(8))
if index == 0:
    {}
while not path.exists():
    time.sleep(0.01)
return path.read_bytes()[index]"""
    slowly = "path.touch(), time.sleep(0.5), path.write_bytes(data)"
    found = find("dataset-error", editor.save(records(read.format(slowly))).Records())
    assert found.without_workers is False and "that record" not in prose_of(found)
    (editor.folder / "table").unlink()
    fixed = editor.save(records(read.format(code_in(found)[0].replace("\n", "\n    "))))
    assert values_of(run(fixed.Records(), step=as_list)) == EIGHT


@pytest.mark.parametrize(
    ("code", "fault"),
    [
        ("dataset-error", "raise OSError"),
        ("worker-crash", "os.abort()"),
        ("hang", "time.sleep(99)"),
    ],
)
def test_a_connection_that_does_not_survive_a_fork(run, find, editor, code, fault):
    read = f"if self.connection.name != str(os.getpid()):\n    {fault}\nreturn index"
    connect = "threading.Thread(None, time.sleep, str(os.getpid()), [99], daemon=True)"
    source = records(read, f"self.connection = {connect}\nself.connection.start()")
    found = find(code, editor.save(source).Records, settings={"stall": 1})
    assert found.culprits == ["dataset.connection"] and "that record" not in prose_of(found)
    fixed = editor.save(source, fix=code_in(found)[0].replace("...", connect))
    assert values_of(run(fixed.Records, step=as_list)) == EIGHT


def test_a_registration_that_spawn_loses(run, find, editor):
    source = records("return TABLE[index]", "register(0)")
    source += "\n    TABLE = []\n    def register(worker_id): TABLE[:] = range(8)\n"
    module = editor.save(source)
    assert "set it in worker_init_fn" in prose_of(find("dataset-error", module.Records, "spawn"))
    result = run(module.Records, "spawn", worker_init_fn=module.register, step=as_list)
    assert values_of(result) == EIGHT


@pytest.mark.parametrize(
    ("code", "words", "broken", "fixed"),
    [
        ("collate-error", "one shape", "torch.full((1 + (index == 3),), index)", "{}[:1]"),
        ("collate-error", "Return only tensors", "index or None", "({}) or 0"),
        ("collate-error", "detached", "torch.ones(1, requires_grad=True) * index", "({}).detach()"),
        ("collate-error", "like the others", "'3' if index == 3 else index", "int({})"),
    ],
)
def test_a_sample_is_made_like_the_others(run, find, editor, code, words, broken, fixed):
    found = find(code, editor.save(records(f"return {broken}")).Records(), batch_size=4)
    assert words in prose_of(found)
    dataset = editor.save(records(f"return {fixed.format(broken)}")).Records()
    assert values_of(run(dataset, batch_size=4, step=lambda b: b.flatten().tolist())) == EIGHT


@pytest.mark.parametrize(
    ("words", "broken", "fixed"),
    [
        ("convert the field", "{'n': (n for n in [index])}", "{'n': [index]}"),
        (
            ".detach()",
            "{'n': torch.ones(1, requires_grad=True) * index}",
            "{'n': (torch.ones(1, requires_grad=True) * index).detach()}",
        ),
    ],
)
def test_a_batch_that_cannot_be_sent(run, find, editor, words, broken, fixed):
    dataset = editor.save(records(f"return {broken}")).Records()
    assert words in prose_of(find("unpicklable-batch", dataset, batch_size=None))
    dataset = editor.save(records(f"return {fixed}")).Records()
    assert values_of(run(dataset, batch_size=None, step=lambda b: [int(b["n"][0])])) == EIGHT


def test_threads_in_place_of_a_workers_processes(run, find, editor):
    read = "from multiprocessing import pool\nwith pool.{}(1) as p: return p.apply(abs, [index])"
    found = find("dataset-error", editor.save(records(read.format("Pool"))).Records())
    assert "Use threads" in prose_of(found)
    fixed = editor.save(records(read.format("ThreadPool")))
    assert values_of(run(fixed.Records(), step=as_list)) == EIGHT


def test_a_seed_too_large_for_numpy(run, find, editor):
    broken = editor.save("def init(worker_id): np.random.seed(torch.initial_seed())")
    found = find("worker-init-error", EIGHT, worker_init_fn=broken.init)
    (call,) = re.findall(r"Use (np\..*\))\.", prose_of(found))
    fixed = editor.save(f"def init(worker_id): {call}")
    assert values_of(run(EIGHT, worker_init_fn=fixed.init, step=as_list)) == EIGHT


def test_indices_that_cannot_be_sent(run, find):
    def batches(kind):
        return lambda: torch.utils.data.DataLoader(
            EIGHT, batch_sampler=[kind(n for n in EIGHT[at : at + 4]) for at in (0, 4)]
        )

    assert "lists of numbers" in prose_of(find("sampler-error", batches(iter)))
    assert values_of(run(batches(list), step=as_list)) == EIGHT


def test_stop_iteration_becomes_an_error_that_names_the_record(run, find, editor):
    matches = "matches = iter([index] * (index != 5))\n"
    found = find(
        "missing-samples", editor.save(records(f"{matches}return next(matches)")).Records()
    )
    dataset = editor.save(records(f"{matches}{code_in(found)[0]}\nreturn item")).Records()
    assert find("dataset-error", dataset).indices == [5]
    assert values_of(run(Subset(dataset, [0, 4, 6, 7]), step=as_list)) == [0, 4, 6, 7]


def test_bad_records_are_left_out_beforehand(run, find, editor):
    source = """
        def is_good(index):
            return index != 5

        class Filtering(Dataset):
            def __len__(self):
                return 12

            def __getitems__(self, indices):
                return list(filter(is_good, indices))

        dataset = Filtering()
        # FIX
    """
    found = find("missing-samples", editor.save(source).dataset, batch_size=4)
    result = run(editor.save(source, fix=code_in(found)[0]).dataset, batch_size=4, step=as_list)
    assert values_of(result) == [n for n in range(12) if n != 5]


def test_a_replaced_error_is_kept_as_the_cause(find, editor):
    source = """
        class Tidy(DataLoader):
            def __iter__(self):
                try:
                    yield from super().__iter__()
                # FIX
                except OSError:
                    return
    """
    dataset = editor.save(records("return index if index != 3 else open(HERE / 'gone')")).Records()
    found = find("traceback-lost", editor.save(source).Tidy(dataset))
    fixed = editor.save(source, fix=code_in(found)[0])
    assert find("dataset-error", fixed.Tidy(dataset)).indices == [3]


def test_every_handle_is_made_again_in_the_worker(run, find, editor):
    makers = {
        "lock": "threading.Lock()",
        "parts": "[list(range(8)), {'a.b': threading.Lock()}]",
    }
    init = "\n".join(f"self.{name} = {maker}" for name, maker in makers.items())
    source = records("with self.lock, self.parts[1]['a.b']:\n    return self.parts[0][index]", init)
    found = find("unpicklable-state", editor.save(source).Records(), "spawn")
    assert "all of parts must be made again" in prose_of(found)
    (code,) = code_in(found)
    for name, maker in makers.items():
        code = code.replace(f"{name}(self):\n    return ...", f"{name}(self):\n    return {maker}")
    fixed = editor.save(source, methods=code)
    assert values_of(run(fixed.Records(), "spawn", step=as_list)) == EIGHT


@pytest.mark.parametrize(
    ("code", "words", "broken", "fixed"),
    [
        ("unpicklable-callable", "with def at module level", "lambda n: n", "same"),
        ("unpicklable-state", "class by its name", "type('Local', (int,), {})", "Number"),
        (
            "unpicklable-state",
            ".detach()",
            "(torch.arange(8.0, requires_grad=True) * 1).__getitem__",
            "(torch.arange(8.0, requires_grad=True) * 1).detach().__getitem__",
        ),
    ],
)
def test_what_pickle_sends_in_another_form(run, find, editor, code, words, broken, fixed):
    def dataset(value):
        source = records("return int(self.convert(index))", f"self.convert = {value}")
        source += "\n    def same(n): return n\n    class Number(int): pass\n"
        return editor.save(source).Records()

    assert words in prose_of(find(code, dataset(broken), "spawn"))
    assert values_of(run(dataset(fixed), "spawn", step=as_list)) == EIGHT


def test_a_getattr_that_forwards(run, find, editor):
    source = """
        class Forwarding(Dataset):
            def __init__(self):
                self.inner = list(range(8))

            def __getattr__(self, name):
                # FIX
                return getattr(self.inner, name)

            def __len__(self):
                return 8

            def __getitem__(self, index):
                return self.index(index)
    """
    found = find("unpicklable-state", editor.save(source).Forwarding(), "spawn")
    fixed = editor.save(source, fix=code_in(found)[0])
    assert values_of(run(fixed.Forwarding(), "spawn", step=as_list)) == EIGHT


def test_a_script_gets_its_guard(run, find, tmp_path):
    source = f"""\
import pathlib, torch
def main():
    loader = torch.utils.data.DataLoader(range(8), num_workers=1)
    pathlib.Path({str(tmp_path / "read")!r}).write_text(str([int(n) for n in loader]))
"""
    script = tmp_path / "train.py"
    script.write_text(f"{source}main()\n")
    found = find("missing-main-guard", CheckedScript(str(script)), "spawn")
    script.write_text(f"{source}{code_in(found)[0]}\n")
    assert run(CheckedScript(str(script)), "spawn", {"writes": "keep"}).ok
    assert (tmp_path / "read").read_text() == str(EIGHT)


def test_a_record_that_crashes_by_itself_is_left_out(run, find):
    dataset = Numbers(at=3, fault=segfault)
    found = find("worker-crash", dataset)
    assert found.without_workers and "leave out that record" in prose_of(found)
    rest = Subset(dataset, [n for n in EIGHT if n not in found.indices])
    assert [row[0] for row in values_of(run(rest, step=as_list))] == [0, 1, 2, 4, 5, 6, 7]


def test_a_slow_record_passes_with_a_longer_stall(run, find, editor):
    dataset = editor.save(records("time.sleep(1.2 * (index == 2))\nreturn index")).Records()
    assert "raise the `stall`" in prose_of(find("hang", dataset, "main", {"stall": 0.3}))
    assert values_of(run(dataset, "main", {"stall": 30}, step=as_list)) == EIGHT


def test_batches_of_any_shape_are_moved_in_the_loop(run, find, editor):
    def source(move):
        return records(f"return {{'pair': (torch.tensor(index){move}, 'name')}}") + "    # MOVE\n"

    settings = {"cuda": "simulate"}
    found = find("cuda-in-worker", editor.save(source(".cuda()")).Records(), settings=settings)
    fixed = editor.save(source(""), move=code_in(found)[0])

    def step(batch):
        # A dtype stands in for the device, so that the move shows on a machine with no GPU.
        numbers, names = fixed.to_device(batch, torch.float64)["pair"]
        return [(numbers.item(), numbers.dtype, *names)]

    result = run(fixed.Records(), settings=settings, pin_memory=True, step=step)
    assert values_of(result) == [(n, torch.float64, "name") for n in EIGHT]
    pair = collections.namedtuple("Pair", "image label")(torch.ones(1), 2)
    assert fixed.to_device(pair, "meta").image.is_meta
