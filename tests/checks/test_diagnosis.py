"""Which of several symptoms is the cause. These traces need no process."""

import pytest

from pytest_dataloader.checks.errors.crashes import no_loader
from pytest_dataloader.checks.registry import cause as diagnose
from pytest_dataloader.checks.trace import Trace
from pytest_dataloader.model.cell import Cell
from pytest_dataloader.model.places import ErrorInfo, Place
from pytest_dataloader.model.settings import Settings
from pytest_dataloader.protocol.faults import Failure, ProcessState
from pytest_dataloader.protocol.plan import Plan
from pytest_dataloader.protocol.progress import LoaderInfo, Phase
from pytest_dataloader.protocol.usage import ShmFull

LIMIT = 2**24
BUS_ERROR = ProcessState(0, Phase.COLLATE, (4, 5), code=-7, place=Place(0, 0, 1, 0))


def trace(**facts):
    plan = Plan(Cell("fork", "fork"), Settings(shm=LIMIT), "tmpfs")
    return Trace(plan, {0: LoaderInfo(workers=2, prefetch=2)}, **facts)


def failure(phase, fetch=0, worker=0, message="", **facts):
    return Failure(phase, ErrorInfo("OSError", message), Place(0, 0, fetch, worker), **facts)


@pytest.mark.parametrize(
    ("facts", "code"),
    [
        ({"crashed": [BUS_ERROR]}, "worker-crash"),
        ({"crashed": [BUS_ERROR], "shm_at_exit": LIMIT}, "shm-exhausted"),
        ({"crashed": [BUS_ERROR], "cured_by_room": True}, "shm-exhausted"),
        ({"crashed": [BUS_ERROR], "shm_full": [ShmFull(LIMIT, 1, "full")]}, "shm-exhausted"),
        (
            {"failures": [failure(Phase.SEND, message="unable to allocate shared memory(shm)")]},
            "shm-exhausted",
        ),
        (
            {"failures": [failure(Phase.FETCH, message="No space left on device", shm_used=0)]},
            "dataset-error",
        ),
        (
            {"failures": [failure(Phase.FETCH, message="Too many open files")]},
            "open-files-exhausted",
        ),
        ({"failures": [failure(Phase.SEND)], "stalled_for": 30}, "unpicklable-batch"),
        ({"failures": [failure(Phase.SEND), failure(Phase.FETCH)]}, "dataset-error"),
        ({"failures": [failure(Phase.FETCH, fetch=2)], "crashed": [BUS_ERROR]}, "worker-crash"),
        ({"failures": [failure(Phase.RECEIVE, worker=-1)], "crashed": [BUS_ERROR]}, "worker-crash"),
        (
            {
                "failures": [
                    failure(Phase.FETCH, message="Cannot re-initialize CUDA in forked subprocess")
                ]
            },
            "cuda-in-worker",
        ),
    ],
)
def test_the_cause_comes_before_its_symptoms(facts, code):
    assert diagnose(trace(**facts)).code == code


def test_the_faster_worker_does_not_decide():
    early, late = failure(Phase.FETCH, 0, 1, indices=(1,)), failure(Phase.FETCH, 1, 0, indices=(2,))
    assert diagnose(trace(failures=[late, early])).indices == [1]


def test_a_clean_trace_has_no_finding():
    assert diagnose(trace(finished=True)) is None


def test_a_script_with_no_loader_may_have_resumed():
    found = no_loader(trace(finished=True))
    assert "resumes from a finished checkpoint has nothing left to train" in found.text


@pytest.mark.parametrize("dead", [[0], [1], [0, 1], [1, 0]])
def test_workers_that_leave_at_a_request_they_cannot_unpickle_have_not_crashed(dead):
    failures = [failure(Phase.RECEIVE, worker=worker, message="no box") for worker in (0, 1)]
    crashed = [ProcessState(n, Phase.IDLE, code=1, place=Place(0, 0, 0, n)) for n in dead]
    found = diagnose(trace(failures=failures, crashed=crashed))
    assert (found.code, found.worker) == ("sampler-error", None) and "no box" in found.text


@pytest.mark.parametrize("later", ["Too many open files", "received 0 items of ancdata"])
def test_spent_descriptors_have_the_systems_words_whichever_call_met_the_limit(later):
    first = failure(Phase.SEND, message="could not duplicate a shared memory file descriptor")
    found = diagnose(trace(failures=[first, failure(Phase.SEND, fetch=1, message=later)]))
    assert found.code == "open-files-exhausted" and "Too many open files" in found.text
