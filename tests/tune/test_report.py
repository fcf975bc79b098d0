import json
import random
import re

import pytest
from traces import make_trace

from bytesched import cli
from bytesched.comm import trace
from bytesched.tune import units


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    trace.write(make_trace(late_s=0.02, kept=0.5), str(tmp_path / "t.json"))
    return tmp_path / "t.json"


def report(capsys, *words):
    status = cli.main(["report", *map(str, words)])
    out, err = capsys.readouterr()
    return status, re.sub(" +", " ", out), err


def test_the_report_says_where_the_time_went(saved, capsys):
    status, out, _ = report(capsys, saved, "--no-picture", "--ranks", "2,1024", "--rates", "1Gb/s")
    assert status == 0
    for line in [
        "step 1,250 ms",
        "compute 1,210 ms",
        "exposed communication (waiting) 40 ms",
        "w0 40 ms",
        "0 1,200 ms 150 ms 50 ms 16 MiB",
        "The slowest is rank 1: it computes 20 ms a step longer",
        "Encodings saved 50%",
        "(not measured)",
        "1024 allreduce",
    ]:
        assert line in out


def test_names_stay_text_in_the_report_and_the_picture(saved, capsys):
    pytest.importorskip("matplotlib")
    saved.write_text(saved.read_text().replace("w0", r"[/red]$x_^$:smile:\u001b"))
    status, out, _ = report(capsys, saved, "--ranks", "2")
    assert status == 0
    assert r"[/red]$x_^$:smile:\x1b" in out
    assert saved.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:1000], "cut short"),
        (lambda text: "", "not valid JSON"),
        (lambda text: "[" * 100_000, "not valid JSON"),
        (lambda text: '{"traceEvents": []}', "not from bytesched"),
        (lambda text: '[{"ph": "X"}]', "not from bytesched"),
        (lambda text: text.replace('"format":1', '"format":2'), "format is 2"),
        (lambda text: text.replace('"dur":', '"x":'), "'dur' is missing"),
        (lambda text: text.replace('"ts":0', '"ts":NaN'), "nan is not a number"),
        (lambda text: text.replace('"pid":1', '"pid":7'), "7 is not a number from 0 to 1"),
    ],
)
def test_a_damaged_or_foreign_trace_gets_one_line(saved, capsys, change, message):
    saved.write_text(change(saved.read_text()))
    status, _, err = report(capsys, saved)
    assert (status, err.count("\n")) == (2, 1)
    assert message in err


def test_no_changed_value_gives_a_traceback(saved, capsys):
    rng, text = random.Random(0), saved.read_text()
    for _ in range(60):
        node = document = json.loads(text)
        while True:
            key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not (isinstance(node[key], dict | list) and node[key]) or rng.random() < 0.1:
                break
            node = node[key]
        node[key] = rng.choice([None, -1, 0, 1, 0.5, 10**12, "x", "send", "ready", [], {}, [[]]])
        saved.write_text(json.dumps(document))
        status, _, err = report(capsys, saved, "--no-picture", "--ranks", "2", "--rates", "1gbit")
        assert (status, err.count("\n")) in ((0, 0), (2, 1))


def test_a_trace_without_a_whole_step_says_so(saved, capsys):
    trace.write(make_trace(steps=1), str(saved))
    assert "no whole step" in report(capsys, saved)[1]


@pytest.mark.parametrize("words", ["--ranks 1025", "--ranks 0", "--rates 10", "--rates 1GB/s"])
def test_bad_predictions_are_refused(saved, capsys, words):
    status, _, err = report(capsys, saved, *words.split())
    assert status == 2
    assert "expected" in err


@pytest.mark.parametrize("text", ["2.5gbit", "2500 Mbit/s", "2.5Gbps", "2.5 Gb/s"])
def test_rates_are_in_bits(text):
    assert units.parse_rate(text) == 2.5e9 / 8
