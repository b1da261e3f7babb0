import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_dataloader.model import redaction
from pytest_dataloader.model.redaction import redact, redact_command, redact_data


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(redaction, "_remembered", set())


@pytest.mark.parametrize(
    ("form", "secret"),
    [
        ("403 for https://{}@example.org/a.tar", "ann:sword@fish"),
        ("s3://{}@bucket/key", "ann:sword/fish"),
        ("https://example.org/a?v=2&auth={}&part=3", "swordfish"),
        ("https://example.org/a?key={}", "swordfish"),
        ("https://example.org/a?X-Amz-Signature={}", "0a1b2c3d"),
        ("host=db password='{}' port=5432", "sword fish"),
        ("Server=db;Uid=ann;Pwd={};", "swordfish"),
        ("{{'apiKey': '{}', 'split': 'val'}}", "swordfish"),
        ("Authorization: Bearer {}", "sw0rd.fish"),
        ("X-Api-Key: {}", "sw0rdfish"),
        ("fetch --db-pass {} --all", "swordfish"),
        ("DB_PASS={} make", "swordfish"),
        ("wandb_key={}", "0a1b2c3d4e5f"),
        ("denied: {}", "hf_swordfish0123456789abcdef"),
    ],
)
def test_a_secret_is_known_by_its_surroundings(form, secret):
    assert redact(form.format(secret)) == form.format("REDACTED")


@pytest.mark.parametrize(
    "text",
    [
        "tokenizer=bert max_tokens=512 TOKENIZERS_PARALLELISM=false key=label PWD=/srv/job",
        "pad_token=[PAD] eos_token='</s>' token=True label_key=target_ids author=someone",
        "--tokenizer bert-base --password-file /run/db --use-auth --passes 3",
        "Unexpected token: bracket. Basic authentication failed, password: expired",
        "connect(password=self.password, token=token, secret=read_secret())",
        "token = words[position]",
        "rows/pass=first/0.parquet --data-key RGB_frames",
        "http://localhost:8000/users/ann@example.org hf://datasets/squad@main",
        "hf_hub_download_with_retries in Wav2Vec2ForSequenceClassificationHead",
    ],
)
def test_ordinary_text_stays(text):
    assert redact(text) == text


def test_the_values_of_variables_and_arguments_go_wherever_they_appear(monkeypatch):
    monkeypatch.setenv("STORE_TOKEN", "red/herring1")
    monkeypatch.setenv("DATABASE_URL", "postgres://ann:blue%20whale@db/prices")
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    monkeypatch.setenv("PWD", "/srv/job")
    monkeypatch.setattr(sys, "argv", ["train.py", "--api-key", "grey\\seal", "--split", "train"])
    redaction.remember(["db.password=swordfish"])
    data = {"a": ["red/herring1 red%2Fherring1", ("blue whale", 3)], "b": repr("grey\\seal")}
    assert redact_data(data) == {"a": ["REDACTED REDACTED", ("REDACTED", 3)], "b": "'REDACTED'"}
    assert redact("swordfish: false in /srv/job, train") == "REDACTED: false in /srv/job, train"


def test_a_password_that_is_a_common_word_spoils_no_path(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "test")
    assert redact("test failed: tests/test_a.py data/test/1.png") == (
        "REDACTED failed: tests/test_a.py data/test/1.png"
    )


def test_a_command_line_keeps_all_but_its_secrets():
    words = ["run", "--password", "a b", "--arg", "token=x1", "--secret=it's", "--key", "label"]
    assert redact_command(words) == (
        "run --password REDACTED --arg token=REDACTED --secret=REDACTED --key label"
    )
    assert "swordfish" not in redact_command(["sh", "-c", "run --password swordfish"])
    assert redact("swordfish was refused") == "REDACTED was refused"


@given(st.lists(st.sampled_from(["token", "--pass", "://", "x1y2z3", *"=:@/'\" \\&?"])))
def test_a_second_redaction_changes_nothing(pieces):
    once = redact("".join(pieces))
    assert redact(once) == once
