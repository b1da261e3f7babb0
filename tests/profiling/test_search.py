"""The search and its sums, on made-up times."""

import itertools
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_dataloader.features.profile.child.search import Search
from pytest_dataloader.features.profile.child.stopwatch import TimedPass, mean_wait, wants_another
from pytest_dataloader.features.profile.messages import Room

ROOMY = Room(10**9, 10**9, shm_base=3, batch=1, trainer_memory=0, worker_memory=1)


def searched(wait_of, room=ROOMY, cores=4, step=0.0, has_stalls=False):
    search = Search(
        room, step, lambda each: replace(each, wait=wait_of(each.workers, each.prefetch))
    )
    search.add_workers(cores, prefetch=None)
    search.add_prefetch(has_stalls)
    return [(each.workers, each.prefetch) for each in search.trials if each.wait is not None]


def test_a_loader_that_computes_is_tried_once_past_the_cores():
    tried = searched(lambda workers, prefetch: 1 / min(workers, 6), cores=6)
    assert tried == [(1, 2), (2, 2), (4, 2), (6, 2), (8, 2), (6, 8)]


def test_a_loader_that_waits_is_followed_far_past_the_cores():
    assert (32, 2) in searched(lambda workers, prefetch: 1 / workers, cores=2)


def test_the_search_ends_when_the_step_hides_the_loading():
    tried = searched(lambda workers, prefetch: max(0, 1 / workers - 0.5), cores=64, step=0.5)
    assert max(workers for workers, _ in tried) == 8


def test_a_longer_queue_is_followed_while_it_pays():
    assert searched(lambda workers, prefetch: 1 / min(prefetch, 8), cores=1)[-2:] == [
        (1, 8),
        (1, 32),
    ]


def test_a_stall_is_met_with_more_workers_and_a_long_queue_at_once():
    def wait_of(workers, prefetch):
        return 0.5 if workers > 2 and prefetch > 8 else 1 + 1 / min(workers, 2)

    assert (4, 32) not in searched(wait_of, cores=2)
    assert searched(wait_of, cores=2, has_stalls=True)[-1] == (4, 32)


@pytest.mark.parametrize(
    ("gaps", "expected"),
    [
        pytest.param([0.01] * 50 + [1] + [0.01] * 50, True, id="one slow batch"),
        pytest.param([1, 0, 0, 0] * 3, False, id="workers that deliver together"),
        pytest.param([5] + [0.01] * 50, False, id="a slow start"),
        pytest.param([1], False, id="one batch"),
    ],
)
def test_what_counts_as_a_stall(gaps, expected):
    arrivals = list(itertools.accumulate(gaps))
    assert TimedPass(4, 4, arrivals, arrivals[-1], is_whole=True).has_stall is expected


@given(st.integers(0, 80), st.integers(0, 120), st.booleans())
def test_nothing_over_a_limit_is_run_and_the_most_workers_that_fit_are(shm, memory, has_stalls):
    room = replace(ROOMY, shm_limit=shm, memory_limit=memory)
    tried = searched(lambda workers, prefetch: 1 / workers**9, room, has_stalls=has_stalls)
    assert all(3 + w * p <= shm and 3 + w * p + w <= memory for w, p in tried)
    most = max(0, min(32, shm - 3, (memory - 3) // 2))
    assert max((workers for workers, _ in tried), default=0) == most


@given(st.lists(st.floats(0, 10), min_size=1), st.integers(0, 8), st.floats(0, 10))
def test_a_step_hides_no_more_than_its_own_time(gaps, depth, step):
    mean = sum(gaps) / len(gaps)
    assert mean_wait(gaps, depth, 0) == pytest.approx(mean, abs=1e-9)
    assert mean_wait(gaps, 0, step) == pytest.approx(mean, abs=1e-9)
    assert mean - step - 1e-9 <= mean_wait(gaps, depth, step) <= mean + 1e-9


def test_a_queue_hides_a_slow_batch_for_as_long_as_it_lasts():
    gaps = [0] * 9 + [5]
    assert [10 * mean_wait(gaps, depth, step=1) for depth in (1, 2, 8)] == [4, 3, 0]


def test_start_up_is_spread_over_the_epoch():
    arrivals = [3 + 0.5 * number for number in range(1, 11)]
    cut = TimedPass(workers=1, depth=2, arrivals=arrivals, ended=arrivals[-1], is_whole=False)
    assert cut.start_up == 3
    assert cut.seconds_per_batch(100) == pytest.approx(0.53)
    assert cut.seconds_per_batch(None) == 0.5


def cut_short(gaps):
    arrivals = list(itertools.accumulate(gaps))
    return TimedPass(workers=1, depth=2, arrivals=arrivals, ended=arrivals[-1], is_whole=False)


def test_a_stall_counts_once_in_an_epoch_unless_it_was_seen_to_recur():
    quick = [0.01] * 49
    once, twice = cut_short([*quick, 1, *quick, 0.01]), cut_short([*quick, 1, *quick, 1])
    assert 1000 * once.seconds_per_batch(1000) == pytest.approx(11, rel=0.02)
    assert 1000 * twice.seconds_per_batch(1000) == pytest.approx(30, rel=0.02)


@pytest.mark.parametrize(
    ("lengths", "expected"), [([], True), ([0.5, 0.5], True), ([1.2], False), ([0.7, 0.7], False)]
)
def test_a_pass_is_added_only_if_it_comes_nearer_to_the_time_for_a_setting(lengths, expected):
    assert wants_another([cut_short([each]) for each in lengths], seconds=1.5) is expected
