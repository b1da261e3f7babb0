"""A reproducer keeps only the text that its fault needs."""

import ast
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_dataloader.features.repro import privacy
from pytest_dataloader.features.repro.privacy import Texts


def cleaned(source):
    texts = Texts.of(source, "")
    return privacy.clean_source(source, texts.without(texts.doubtful))


@pytest.mark.parametrize(
    "source",
    [
        'login = ("ann", "swordfish")',
        'def f(x="swordfish", *, y=b"\\xffswordfish"): pass',
        'x = {"a": ["swordfish"], "swordfish9": 1}',
        "x = f\"é {a!r:>12} swordfish {b['swordfish9']}\"",
        'x = ("sword"\n     "fish")',
        'x = """é\nswordfish\n"""; y = "swordfish é"',
        'raise OSError("denied for swordfish9")',
    ],
)
def test_any_literal_can_be_taken_out(source):
    assert "sword" not in ast.unparse(ast.parse(cleaned(source)))


@pytest.mark.parametrize(
    "source",
    [
        'db_pass = "swordfish"',
        'connect(api_key="swordfish")',
        'settings["token"] = "swordfish"',
        'def f(secret=b"swordfish"): pass',
        'url = "s3://me:swordfish@bucket/key"',
        'url = f"https://example.org/{x}?sig=swordfish"',
    ],
)
def test_a_known_secret_goes_without_a_trial(source):
    assert "swordfish" not in privacy.clean_source(source, Texts.of(source, "").without())


def test_the_wording_of_code_stays():
    source = (
        'def f(x: "torch.Tensor"):\n'
        '    assert x["label"], "the label is missing"\n'
        '    return {"image": open(os.environ["DATA_ROOT"], "rb"), "kind": "float32"}\n'
    )
    assert cleaned(source) == source


def test_paths_below_home_keep_working(monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    source = privacy.clean_source("x = f'/home/someone/data/{1}'", {})
    names = {"os": os}
    exec(source, names)
    assert "someone" not in source and names["x"] == "/home/someone/data/1"


def test_comments_and_docstrings_are_left_out():
    source = (
        'class A:\n    """swordfish\n    """\n\n    # swordfish\n    x = "#"  # swordfish\n'
        '    def f(self): "swordfish"'
    )
    assert privacy.without_remarks(source) == 'class A:\n    x = "#"\n    def f(self): pass'


@given(st.lists(st.booleans(), max_size=20), st.integers(0, 45))
def test_only_a_text_that_is_needed_stays_however_soon_the_budget_ends(needs, budget):
    texts = Texts(doubtful=tuple(f"t{number}" for number in range(len(needs))))
    needed = {text for text, is_needed in zip(texts.doubtful, needs, strict=True) if is_needed}
    trials = []

    def shows_fault(withheld):
        trials.append(withheld)
        return needed.isdisjoint(withheld)

    withheld, was_seen = texts.search(shows_fault, lambda: len(trials) >= budget)
    kept = set(texts.doubtful) - set(withheld)
    assert kept == needed if was_seen else kept <= needed
    assert was_seen or budget < 2 * len(needs)
    assert len(set(withheld.values())) == len(withheld)


def test_a_needed_text_loses_the_parts_that_are_not_but_keeps_its_host():
    source = 'x = "scheme://store.example.org/0a1b2c3d4e"'

    def shows_fault(withheld):
        return "scheme://" in privacy.clean_source(source, withheld)

    withheld, was_seen = Texts.of(source, "").search(shows_fault, lambda: False)
    assert was_seen
    assert privacy.clean_source(source, withheld) == "x = 'scheme://store.example.org/0a0a0a0a0a'"


ARCHIVE = """
    VAULT = "Zq7plumtree"

    class Archive(Dataset):
        '''Ask for Zq7docstring.'''

        def __init__(self):
            self.login, self.salt = ("ann", "Zqpears"), b"Zq7bytes"

        def __len__(self):
            return 4

        def __getitem__(self, index, region="Zq7default"):
            query = f"Zq7literal{index}", VAULT, self.salt, region  # or Zq7comment
            if index == 2:
                raise OSError(f"refused {self.login[1]} in {query}")
            return index

    def test_it(dl):
        dl.check(Archive())
"""


def made_for(project, *options):
    project.pytest("--dl-repro=out", "--dl-start=main", "--dl-repro-budget=1", *options)
    (found,) = project.runs[0]["findings"]
    files = "".join(file.read_text() for file in sorted((project.path / "out").iterdir()))
    return found, files


@pytest.mark.slow
def test_a_script_and_its_report_keep_no_text_that_the_fault_can_do_without(project):
    project.tests(ARCHIVE)
    found, files = made_for(project)
    assert found["reproducer"]["verified"]
    assert "Zq" not in files and "class Archive" in files


@pytest.mark.slow
def test_an_unverified_script_keeps_none(project):
    project.tests(ARCHIVE.replace("index == 2", "'pytest' in __import__('sys').modules"))
    found, files = made_for(project)
    assert not found["reproducer"]["verified"]
    assert "class Archive" in files and "Zq" not in files


@pytest.mark.slow
def test_needed_text_stays_and_a_users_file_is_not_replaced(project):
    project.tests(
        """
        def test_it(dl):
            dl.check(["12.50", "12,50 EUR"], collate_fn=lambda x: float(x[0].encode("cp1252")))
        """
    )
    found, _ = made_for(project)
    script = project.path / found["reproducer"]["path"]
    code = script.read_text().split('"""')[2]
    assert found["reproducer"]["verified"] and "12,50 EUR" in code and "cp1252" in code
    script.write_text("mine")
    found, _ = made_for(project)
    assert "No reproducer was written" in found["text"] and script.read_text() == "mine"
