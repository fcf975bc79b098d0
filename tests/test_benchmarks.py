"""The benchmark runs and reports what it measured. No test looks at a speed."""

import os
import sys

import pytest
from ranks import ROOT, netlab_works, run_command

from benchmarks import link, results, timing
from benchmarks.plan import SUITE
from benchmarks.publish import publish

TINY_GRADIENT_BYTES = 1000 * (16 * 16 + 16) * 4
needs_netlab = pytest.mark.skipif(not netlab_works(), reason="needs network namespaces")


def benchmark(*arguments):
    return run_command([sys.executable, "-m", "benchmarks", *arguments], cwd=ROOT)


@needs_netlab
def test_a_cell_counts_bytes_and_compares_losses(tmp_path):
    output = tmp_path / "results.json"
    results.save(output, "an earlier cell", {})
    effort = ["--warmup", 2, "--steps", 2, "--trial-steps", 1]
    done = benchmark("cell", "tiny", "--load", 1, "--loop", "clip", *effort, "--results", output)
    assert done.returncode == 0, done.stderr

    cells = results.load(output)
    assert list(cells) == ["an earlier cell", "tiny, clip, np 2, load 1"]
    record = cells["tiny, clip, np 2, load 1"]
    alone, ddp, ours = (record["runs"][name] for name in ("alone", "ddp", "bytesched"))
    assert 8 * TINY_GRADIENT_BYTES / record["rate_bps"] == pytest.approx(alone["step_s"])
    assert ddp["step_bytes"] == pytest.approx(TINY_GRADIENT_BYTES, rel=0.2)
    assert ours["losses"] == pytest.approx(ddp["losses"], rel=1e-5)
    assert ours["agrees"]
    assert not results.losses_agree(alone["losses"], ddp["losses"], alone["losses"])


@needs_netlab
def test_link_rate_changes_both_directions_of_every_link():
    show = "for n in host0 host1 switch; do tc -n $n qdisc; done"
    script = f"link-rate 7mbit; {show}; echo LIFTED; link-rate none; {show}"
    done = run_command(link.on_cluster(["sh", "-ec", script], 2, 1e9))
    shaped, lifted = done.stdout.split("LIFTED")
    assert shaped.count("rate 7Mbit") == 4
    assert "tbf" not in lifted


@needs_netlab
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_single_threaded_hosts_get_cores_of_their_own():
    show = "grep Cpus_allowed_list /proc/self/status"
    command = link.on_cluster(["sh", "-ec", f"{show}; ssh host1 {show}"], 2)
    first, second = run_command(command, env={"OMP_NUM_THREADS": 1}).stdout.splitlines()
    assert first != second


@pytest.mark.parametrize("flag", [["--rate", "fast"], ["--steps", "0"], ["--contenders", "dpp"]])
def test_a_bad_flag_is_named(flag):
    done = benchmark("cell", "tiny", *flag)
    assert done.returncode == 2
    assert all(word in done.stderr.splitlines()[-1] for word in flag)


def test_warm_up_is_neither_timed_nor_counted():
    sent = []
    sizes = iter([1000, 1000, 10, 20, 30])
    measured = timing.time_steps(
        lambda: sent.append(next(sizes)), warmup=2, steps=3, sent_bytes=lambda: sum(sent)
    )
    assert (len(measured.times_s), measured.step_bytes) == (3, 20)


def test_losses_that_are_not_numbers_never_agree():
    assert not results.losses_agree([1.0, float("nan")], [1.0, 0.9], [1.0, 0.8])


def save_suite(path, step_s, agrees=True, disturbed=None):
    for cell, seconds in zip(SUITE, step_s, strict=True):
        run = {"step_s": 2.0, "step_bytes": 4e7, "limit_s": 0.5, "steps": 10, "warmup": 5}
        run["cpu_s"] = 0.4
        runs = dict.fromkeys(("alone", *cell.contenders, *cell.secondary), run)
        runs["bytesched"] = run | {"step_s": seconds, "agrees": agrees}
        if cell.model == disturbed:
            runs["alone"] = run | {"cpu_s": 0.8}
        results.save(path, cell.key, {"rate_bps": 3e8, "bucket_mb": 5, "runs": runs})


def test_publishing_replaces_only_the_marked_tables(tmp_path):
    page = tmp_path / "benchmarks.md"
    page.write_text("Before\n<!-- results: headline -->\nSTALE\n<!-- end of results -->\nAfter\n")
    save_suite(tmp_path / "results.json", [2, 2, 2, 0.5, 0.5, 0.5], disturbed="bert")
    records = results.load(tmp_path / "results.json")

    publish(records, tmp_path)
    text = page.read_text()
    before, _, headline, _, after, *rest = text.splitlines()
    assert (before, after) == ("Before", "After")
    assert "**2.00x**" in headline
    assert any(row.startswith("| VGG-16 |") and "**4.00x**" in row for row in rest)
    assert {row.split(" | ")[0] for row in rest if "†" in row} == {"| BERT"}
    assert (tmp_path / "img" / "benchmark.png").read_bytes().startswith(b"\x89PNG")

    publish(records, tmp_path)
    assert page.read_text() == text


def test_a_cell_whose_runs_computed_at_different_speeds_is_disturbed():
    def record(**cpu_s):
        return {"rate_bps": 1e9, "runs": {name: {"cpu_s": s} for name, s in cpu_s.items()}}

    assert not results.is_disturbed(record(alone=1.0, ddp=1.1, bytesched=1.05, fsdp2=2.0))
    assert results.is_disturbed(record(alone=1.0, ddp=1.5, bytesched=1.05))
    assert not results.is_disturbed(record(alone=1.0, ddp=1.5) | {"rate_bps": None})


def test_results_whose_losses_differ_are_not_published(tmp_path):
    save_suite(tmp_path / "results.json", [1] * 6, agrees=False)
    done = benchmark("publish", "--results", tmp_path / "results.json", "--docs", tmp_path / "docs")
    assert done.returncode == 1
    assert "bytesched in gpt2, plain" in done.stderr
    assert not (tmp_path / "docs").exists()
