import pytest
import torch
from loaders import Numbers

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
