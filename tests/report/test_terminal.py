"""The closing table and the shortening of repeats, on runs made from a stored one."""

import copy
import json
from pathlib import Path

import pytest

from pytest_dataloader.report import data, html, terminal
from pytest_dataloader.report.repeats import Repeats

STORED = json.loads((Path(__file__).parents[1] / "stored" / "schema-1.json").read_text())
MIB = 2**20


def run_of(test, cell="fork", start=None, **changes):
    run = copy.deepcopy(STORED["runs"][0])
    run.update(test=test, ok=True, expected=False, spawn=None, built_at=None)
    run.update(findings=[], ignored=[], caveats=[], overrides=[])
    run["cell"].update(id=cell, start=start or cell)
    run["shm"].update(backend="tmpfs", limit=8 * MIB, peak=2 * MIB)
    run["memory"].update(limit=None)
    return run | changes


def finding(text="hang: it waits", **facts):
    known = {"indices": [], "culprits": [], "reproducer": None}
    return {"code": text.partition(":")[0], "text": text, **known, **facts}


def table(*runs, verbose=False):
    return list(terminal.table(runs, verbose=verbose))


def test_failures_come_first_and_passes_are_folded():
    runs = [
        run_of("a"),
        run_of("b", findings=[finding()], expected=True, referee="agrees"),
        run_of("z", "main"),
        run_of("z", "spawn", findings=[finding()], caveats=["thin"]),
    ]
    assert table(*runs) == [
        "z  (shm limit 8 MiB, tmpfs)",
        "  spawn  hang  peak 2 MiB",
        "  main   ok    peak 2 MiB",
        "  - [spawn] caveat: thin",
        "",
        "2 loader runs ended as expected, 1 with an expected finding, 1 confirmed by the referee, "
        "highest peak 2 MiB (-v lists each)",
    ]
    assert table(*reversed(runs)) == table(*runs)
    assert "  fork  hang (expected)  peak 2 MiB" in table(*runs, verbose=True)


LOADER = {"name": "Loader", "built_at": "t.py:3", "batches": 2, "workers": 2, "start": "fork"}


@pytest.mark.parametrize(
    ("changes", "line"),
    [
        ({"caveats": ["thin"]}, "  - caveat: thin"),
        ({"ignored": [finding()]}, "  - ignored: hang"),
        ({"cell": "spawn", "start": "fork"}, "  spawn  ok  peak 2 MiB  (ran fork)"),
        ({"loaders": [LOADER]}, "  - Loader at t.py:3 gave 2 batches"),
    ],
)
def test_a_pass_with_something_to_tell_is_not_folded(changes, line):
    assert line in table(run_of("a", **changes))


def test_calls_are_numbered_in_the_order_that_the_test_made_them():
    lines = table(run_of("a"), run_of("a", findings=[finding()]))
    assert lines[1:3] == ["  fork call 2  hang  peak 2 MiB", "  fork call 1  ok    peak 2 MiB"]


def test_overrides_take_one_line_for_each_option():
    notes = {test: f"the marker's shm={test}M overrides --dl-shm=8M" for test in "12"}
    runs = [run_of(test, overrides=[note]) for test, note in notes.items()]
    assert table(*runs)[1:] == ["a marker overrides --dl-shm=8M in 2 tests"]
    assert f"  - {notes['2']}" in table(*runs, verbose=True)


def test_limits_are_per_rank_only_with_several_ranks():
    shared = run_of("a", ranks=4, memory={"limit": 64 * MIB})
    conditions = "shm limit 8 MiB per rank, memory limit 64 MiB per rank, 4 ranks, tmpfs"
    assert table(shared, verbose=True)[0] == f"a  ({conditions})"
    assert conditions in html.page(data.document([shared]))
    assert "per rank" not in html.page(STORED)


def shown(*findings, tests="aaa"):
    repeats = Repeats()
    return [
        repeats.text_of(run_of(test, findings=[found]), cell)
        for test, cell, found in zip(tests, ("main", "fork", "spawn"), findings, strict=False)
    ]


def test_a_repeat_keeps_only_what_is_new():
    first = "hang: stuck in the training process (no workers)\n\n  </torch_1_2>\n\nFix: a"
    later = "hang: stuck in worker 1 ({}, 2 workers)\n\n  </torch_3_4>\n\nFix: b"
    assert shown(finding(first), finding(later.format("fork")), finding(later.format("spawn"))) == [
        first,
        "hang: stuck in worker 1 (fork, 2 workers)\n"
        "The same as in main, above, but for this:\n\nFix: b",
        "hang: stuck in worker 1 (spawn, 2 workers)\nThe same as in main and fork, above.",
    ]


@pytest.mark.parametrize(
    ("other", "tests"),
    [
        (finding("hang: it sleeps\n\nFix: a"), "aa"),
        (finding("hang: it waits\n\nFix: a", indices=[3]), "aa"),
        (finding("hang: it waits\n\nFix: a"), "ab"),
    ],
    ids=["sentence", "index", "test"],
)
def test_another_fault_is_printed_whole(other, tests):
    assert shown(finding("hang: it waits\n\nFix: a"), other, tests=tests)[1] == other["text"]
