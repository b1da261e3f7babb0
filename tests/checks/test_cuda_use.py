import os
import threading

import pytest
import torch
from loaders import MIB, Blocks, Numbers

from pytest_dataloader import UsageError

needs_gpu = pytest.mark.skipif(not torch.cuda.device_count(), reason="there is no GPU")
SIMULATE = {"cuda": "simulate"}


def by_method():
    return torch.zeros(2).cuda() + 1


def by_keyword():
    return torch.zeros(2, device="cuda:0")


def by_module():
    with torch.no_grad():
        return torch.nn.Linear(2, 2).to("cuda").weight[0].detach()


def and_back():
    return torch.zeros(2).to(torch.device("cuda")).cpu()


def if_available():
    return torch.zeros(2).to("cuda" if torch.cuda.is_available() else "cpu")


def with_the_compiler():
    import torch._dynamo

    return torch.zeros(2)


@pytest.mark.parametrize("start", ["fork", "spawn"])
@pytest.mark.parametrize("fault", [by_method, by_keyword, by_module, if_available])
def test_a_simulated_move_is_caught(find, start, fault):
    found = find("cuda-in-worker", Numbers(at=1, fault=fault), start, SIMULATE, batch_size=None)
    assert found.culprits == ["batch"] and f"in {fault.__name__}" in found.text


def test_use_alone_matters_only_under_fork(run, find):
    dataset = Numbers(at=1, fault=and_back)
    assert "in and_back" in find("cuda-in-worker", dataset, "fork", SIMULATE, batch_size=None).text
    assert run(dataset, "spawn", SIMULATE, batch_size=None).ok
    assert run(Numbers(at=1, fault=by_method), "main", SIMULATE, batch_size=None).ok


def draws_on_the_gpu():
    generator = torch.Generator(device="cuda").manual_seed(1)
    assert isinstance(generator, torch.Generator)
    return torch.rand(2, generator=generator)


def asks_for_pinned_memory():
    return torch.empty(2, pin_memory=True)


def makes_a_stream():
    torch.cuda.Stream()
    return torch.zeros(2)


@pytest.mark.parametrize("fault", [draws_on_the_gpu, asks_for_pinned_memory, makes_a_stream])
def test_a_use_that_moves_no_tensor_is_caught(run, find, fault):
    dataset = Numbers(at=1, fault=fault)
    found = find("cuda-in-worker", dataset, "fork", SIMULATE, batch_size=None)
    assert f"in {fault.__name__}" in found.text
    assert run(dataset, "main", SIMULATE, batch_size=None).ok
    find("cuda-in-worker", dataset, "fork", batch_size=None)


def trains_as_on_a_gpu(batch):
    torch.cuda.reset_peak_memory_stats()
    states = torch.cuda.get_rng_state_all()
    began, ended = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    began.record()
    side = torch.cuda.Stream()
    with torch.cuda.device(0), torch.cuda.stream(side):
        batch = batch.float().cuda(non_blocking=True)
    torch.cuda.current_stream().wait_stream(side)
    batch.record_stream(torch.cuda.current_stream())
    weight = torch.ones(2, device="cuda", requires_grad=True)
    (weight * batch).sum().backward()
    torch.optim.AdamW([weight], lr=0.5, weight_decay=0).step()
    ended.record()
    ended.synchronize()
    torch.cuda.set_rng_state_all(states)
    return round(weight.sum().item(), 3), began.elapsed_time(ended) > 0, len(states)


@pytest.mark.slow
def test_a_step_that_is_written_for_a_gpu_runs(run):
    result = run([torch.ones(2)], "main", SIMULATE, step=trains_as_on_a_gpu)
    assert (result.findings, result.steps) == ([], [(1.0, True, 1)])


@pytest.mark.slow
def test_the_simulation_does_not_break_torchs_compiler(run):
    assert run(Numbers(at=1, fault=with_the_compiler), "spawn", SIMULATE, batch_size=None).ok


@needs_gpu
@pytest.mark.parametrize("initialised", [False, True])
def test_real_tensors_are_caught(project, initialised):
    project.tests(f"""
        def on_gpu():
            return torch.zeros(2).cuda()

        def test_it(dl):
            if {initialised}:
                torch.zeros(1).cuda()
            with dl.finds("cuda-in-worker", only=["fork", "spawn"]) as caught:
                dl.check(Numbers(at=1, fault=on_gpu), batch_size=None)
            assert not caught.finding or "simulated" not in caught.finding.text
    """)
    project.pytest("--dl-start=main,fork,spawn").assert_outcomes(passed=3)


def describes_the_gpu():
    facts = [torch.cuda.get_device_name(0), torch.cuda.get_device_properties(0).total_memory > 0]
    if hasattr(torch, "accelerator"):
        assert torch.accelerator.is_available() and torch.accelerator.device_count() == 1
        torch.accelerator.synchronize()
    return torch.utils.data.DataLoader([facts], batch_size=None, pin_memory=True)


class Pinnable:
    in_thread = None

    def pin_memory(self):
        self.in_thread = threading.current_thread().daemon
        return self


def test_torchs_pin_thread_runs_and_copies(run):
    def step(batch):
        tensor, own = batch
        return tensor.tolist(), tensor.is_shared(), own.in_thread

    def collate(samples):
        return samples[0], Pinnable()

    result = run(Numbers(2), "fork", SIMULATE, collate_fn=collate, pin_memory=True, step=step)
    assert result.ok and result.steps == [([0, 1], False, True), ([1, 2], False, True)]


@pytest.mark.parametrize(
    ("start", "where"), [("fork", "torch's pin thread"), ("main", "the training process")]
)
def test_an_error_in_pinning_is_named_and_its_fix_works(run, find, start, where):
    def expanded(samples):
        return samples[0].expand(3, 2)

    def mended(samples):
        return expanded(samples).contiguous()

    found = find("collate-error", Numbers(), start, SIMULATE, collate_fn=expanded, pin_memory=True)
    assert found.headline == f"pinning a batch raised RuntimeError in {where}"
    assert ".contiguous()" in found.fixes[0] and found.basis == "predicted"
    assert run(Numbers(), start, SIMULATE, collate_fn=mended, pin_memory=True).ok


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="there is a GPU")
def test_the_pin_thread_lowers_the_need_for_shared_memory(run, find):
    found = find("shm-exhausted", Blocks(), "fork", {"shm": "5M"}, pin_memory=True)
    assert "no pin thread" in found.notes[0]
    assert "pin thread" not in find("shm-exhausted", Blocks(), "fork", {"shm": "5M"}).text
    result = run(Blocks(), "fork", {"shm": "5M", **SIMULATE}, pin_memory=True)
    assert result.ok and round(result.shm.peak / MIB) == 4
    # The thread may keep up in this run, and need not in the next.
    found = find("shm-exhausted", Blocks(), "fork", {"shm": "4M", **SIMULATE}, pin_memory=True)
    assert "falls behind" in found.notes[0]


def test_the_simulated_gpu_can_be_asked_about_itself(run):
    assert run(describes_the_gpu, "fork", SIMULATE, step=list).steps == [["Simulated GPU", True]]


@pytest.mark.skipif(
    not hasattr(torch, "accelerator"), reason="this torch has no accelerator module"
)
def test_a_move_to_the_accelerator_is_caught(find):
    def moves():
        return torch.zeros(2).to(torch.accelerator.current_accelerator())

    find("cuda-in-worker", Numbers(at=1, fault=moves), "fork", SIMULATE, batch_size=None)


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="there is a GPU")
def test_simulation_is_always_said(run):
    assert run(range(2), "main").caveats == []
    assert run(range(2), "main", SIMULATE).caveats == ["CUDA was simulated"]
    assert run(range(2), "main", step=lambda batch: batch.cuda()).caveats == ["CUDA was simulated"]


@pytest.fixture(params=["is_available", "backward"])
def spoilt_gpu(request, monkeypatch):
    """A mocked GPU, after a call that leaves no sign in this process and spoils its forks."""
    parent, backward = os.getpid(), torch.autograd.backward

    def backward_unless_forked(*args, **kwargs):
        if os.getpid() != parent:
            raise RuntimeError("Unable to handle autograd's threading in combination with fork")
        backward(*args, **kwargs)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    if request.param == "backward":
        monkeypatch.setattr(torch.autograd, "backward", backward_unless_forked)
        # In a CUDA build, an earlier test's `is_available()` would be the first cause found.
        monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: False)
    else:
        monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: os.getpid() != parent)
    return request.param


def trains_first():
    torch.ones(1, requires_grad=True).sum().backward()
    return range(2)


def test_a_process_that_spoils_its_forks_gets_a_fresh_trainer(run, spoilt_gpu):
    result = run(trains_first, "main")
    assert (result.ok, result.trainer, result.caveats) == (True, "fresh", [])
    with pytest.raises(UsageError, match=f"trainer=fork cannot work.*{spoilt_gpu}"):
        run(trains_first, "main", {"trainer": "fork"})


def test_a_source_that_cannot_leave_such_a_process_says_so(run, spoilt_gpu):
    lock = threading.Lock()
    assert "fresh trainer cannot" in run([lock], "main", collate_fn=len).caveats[0]
    if spoilt_gpu == "backward":
        with pytest.raises(UsageError, match="the trainer cannot use the GPU"):
            run(lambda: lock and trains_first(), "main")


@needs_gpu
@pytest.mark.parametrize(
    "touch", ["torch.cuda.is_available()", "torch.ones(1, requires_grad=True).sum().backward()"]
)
def test_a_real_gpu_is_used_after_the_test_has_touched_it(project, touch):
    project.tests(f"""
        def step(batch):
            weight = torch.ones(1, device="cuda", requires_grad=True)
            (weight * batch.cuda()).sum().backward()
            return torch.cuda.get_device_name(), batch.is_pinned()

        def test_it(dl):
            {touch}
            result = dl.check(Numbers(), pin_memory=True, step=step)
            assert (result.trainer, result.caveats) == ("fresh", [])
            assert set(result.steps) == {{(torch.cuda.get_device_name(), True)}}
    """)
    project.pytest("--dl-start=main,fork,spawn").assert_outcomes(passed=3)
