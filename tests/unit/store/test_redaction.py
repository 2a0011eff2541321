"""Redaction of secrets and absolute paths."""

import json
from datetime import date
from pathlib import Path

import numpy as np
import pytest

from rocflow.store.redaction import redact_record, redact_value

TOKEN = "hf_" + "a1B2" * 8


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("postgresql://ann:hunter2@db:5432/x", "postgresql://ann:***@db:5432/x"),
        ("ann:hunter2@db.example.org", "ann:***@db.example.org"),
        ("ann:p@ss/w0:rd@10.0.0.7:5432/x", "ann:***@10.0.0.7:5432/x"),
        ("ann@lab.org:hunter2@smtp", "ann@lab.org:***@smtp"),
        ("root:hunter2@tcp(db:3306)/x", "root:***@tcp(db:3306)/x"),
        ("cannot reach 'scott/tiger@orcl'.", "cannot reach 'scott/***@orcl'."),
        ("dsn=scott/tiger@db01:1521/x", "dsn=scott/***@db01:1521/x"),
        ("scott/tiger@//db:1521/x", "scott/***@//db:1521/x"),
        ("jdbc:oracle:thin:scott/tiger@db:1521", "jdbc:***@db:1521"),
        ("uid=ann pw=hunter2 --db-pw hunter3", "uid=ann pw=*** --db-pw ***"),
        ({"db_pw": "hunter2", "dbPass": 123456}, {"db_pw": "***", "dbPass": "***"}),
        ({"pw": 123456, "PGPW": "x"}, {"pw": "***", "PGPW": "***"}),
        ("redis://:p@ss/w0rd@cache", "redis://:***@cache"),
        (f"https://{'z9' * 10}@example.org/r.git", "https://***@example.org/r.git"),
        ("https://example.org/m?v=2&sig=abc%2F&x=1", "https://example.org/m?v=2&sig=***&x=1"),
        ("Server=db;Pwd=hunter2;Uid=ann", "Server=db;Pwd=***;Uid=ann"),
        ("connect(password='two words')", "connect(password='***')"),
        ('{"apiKey": "hunter2"}', '{"apiKey": "***"}'),
        ("error: password=hunter2", "error: password=***"),
        ("Authorization: Bearer abc.def", "Authorization: ***"),
        ("fetch --hf-token hunter2 --max-tokens 5", "fetch --hf-token *** --max-tokens 5"),
        (["--password", "hunter2", "--user", "annie"], ["--password", "***", "--user", "annie"]),
        ("password 'hunter2' was rejected", "password '***' was rejected"),
        ("no /gpfs/ann/run/net.pt", "no .../net.pt"),
        (f"401 for {TOKEN}.", "401 for ***."),
        ('File "/home/ann/work/net.py", line 3', 'File ".../net.py", line 3'),
        ("no /Users/ann, nor sqlite:////home/ann/a.db", "no ~, nor sqlite:///.../a.db"),
        ("see file:///home/ann/a.db", "see file://.../a.db"),
    ],
)
def test_secrets_and_paths_are_redacted_idempotently(value, expected):
    assert redact_value(value) == expected
    assert redact_value(expected) == expected


def test_non_secret_values_are_unchanged():
    values = {
        "max_tokens": 128,
        "token_pattern": r"\w+",
        "pad_token": "[PAD]",
        "tokenizer": "bert",
        "use_auth_token": True,
        "loss_per_token": 0.3,
        "n_pass": 2,
        "sort_key": "length",
        "author": "ann",
        "secretion": "high",
        "classes": ["/m/01g317", "a/b/c", "1/2"],
        "url": "https://example.org:8080/v1/ann@lab/predict",
        "pw": 2.5,
        "class_weight": {"password": 2, "secret": 1},
        "references": ["d/m@3fa1", "d/m@previous", "see d/m@a1b2c3d4e5f6.", "org/bert@main"],
        "val/recall@k": ["val/recall@10", "val/acc@top1", "val/map@0.5", "icons/cat@2x.png"],
        "remotes": ["git@github.com:lab/x.git", "mailto:ann@lab.org", "python:3.14@sha256:ab"],
        "route": "/v1/predict",
        "weights": "models/net/best.pt",
        "message": "models.net.file: ../runs/a/b.pt is 3/4 written",
    }
    assert redact_value(values) == values


def test_secrets_are_redacted_by_key_and_where_repeated(monkeypatch, tmp_path):
    monkeypatch.setenv("DB_PASSWORD", "from-the-environment")
    (tmp_path / "my work").mkdir()
    monkeypatch.chdir(tmp_path / "my work")
    params = {
        "HF_TOKEN": "plain",
        "login": {"password": 123456, "user": "ann"},
        "credentials": {"a": "nested"},
        "uri": "mysql://ann:hunter2@db/x",
        "cache": "/home/ann smith/my cache",
        "vocabulary": Path.cwd() / "words.txt",
    }
    error = f"plain, 123456, nested, hunter2, from-the-environment, explained in {Path.cwd()}/a.log"

    assert redact_value(params) == {
        "HF_TOKEN": "***",
        "login": {"password": "***", "user": "ann"},
        "credentials": "***",
        "uri": "mysql://ann:***@db/x",
        "cache": ".../my cache",
        "vocabulary": "words.txt",
    }
    assert redact_value(error, params) == "***, ***, ***, ***, ***, explained in a.log"


def test_column_class_and_model_names_are_not_secret_keys():
    version_inputs = {
        "data": {"slice password_reset": {"sha256": "ab12"}},
        "split": {"where": {"qc_pass": ["good"]}},
        "model": {"member auth": "cd34", "params": {"where": {"api_key": "hunter2"}}},
        "library": {"google-auth": "2.40"},
    }
    model = {"member auth": "cd34", "params": {"where": {"api_key": "***"}}}
    assert redact_record(version_inputs) == version_inputs | {"model": model}
    message = "In qc_pass=good and password_reset=true the metrics are too good."
    assert redact_record(message, version_inputs) == message
    assert redact_record("hunter2, password=other", version_inputs) == "***, password=***"


def test_arbitrary_values_become_strict_json():
    meta = {"lr": np.float32(0.5), 3: (np.arange(2),), "day": date(2026, 1, 2), "loss": np.nan}
    round_tripped = json.loads(json.dumps(redact_value(meta), allow_nan=False))
    assert round_tripped == {"lr": 0.5, "3": [[0, 1]], "day": "2026-01-02", "loss": "nan"}
