"""The scheduler of `./run.sh gpu-check`, on jobs that need no GPU and no torch."""

import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from benchmarks.gpu_check.catalog import PARTS, select_jobs
from benchmarks.gpu_check.scheduler import Job, Limits, Scheduler
from benchmarks.gpu_check.summary import format_summary
from ds_lowrank.distributed.signals import is_alive

LIMITS = Limits(gpu_bytes=10, slot_count=4, total_seconds=90, job_seconds=90, exclusive_seconds=90)
PREAMBLE = """
import os, pathlib, subprocess, sys, time
from benchmarks.gpu_check.protocol import OUT_OF_MEMORY_EXIT_CODE, Client
client = Client()
def wait_for_file(name):
    while not os.path.exists(name):
        time.sleep(0.01)
"""
PASS = "client.send_result({'status': 'passed'})"
# As the launcher does, it puts its child in another session.
START_CHILD = """
child = subprocess.Popen(['sleep', '600'], start_new_session=True)
pathlib.Path('partial').write_text(str(child.pid))
os.rename('partial', 'child')
"""


@pytest.fixture
def run_scripts(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    monkeypatch.chdir(tmp_path)

    def run_jobs(scripts, **limits):
        jobs = [Job(name, [sys.executable, "-c", PREAMBLE + script], gpu_bytes=1) for name, script in scripts.items()]
        results = []
        Scheduler(jobs, replace(LIMITS, **limits), tmp_path, results.append, lambda _name, _output: None).run_jobs()
        assert sorted(result["name"] for result in results) == sorted(scripts)
        return {result["name"]: result for result in results}

    return run_jobs


def get_statuses(results):
    return {name: result["status"] for name, result in results.items()}


def test_failure_hang_and_shortage_stop_no_other_job(run_scripts):
    scripts = {
        "raises": "raise ValueError('planted')",
        "hangs": "client.reserve_memory(1, exclusive=True); time.sleep(600)",
        "too-large": f"client.reserve_memory(11); {PASS}",
        "no-result": "",
        "retried": f"os.path.exists('tried') or (open('tried', 'w'), sys.exit(OUT_OF_MEMORY_EXIT_CODE)); {PASS}",
        "out-of-memory": "sys.exit(OUT_OF_MEMORY_EXIT_CODE)",
        "passes": PASS,
    }
    results = run_scripts(scripts, exclusive_seconds=0.3)
    assert get_statuses(results) == {
        "raises": "failed",
        "hangs": "timed out",
        "too-large": "skipped",
        "no-result": "failed",
        "retried": "passed",
        "out-of-memory": "failed",
        "passes": "passed",
    }
    assert "raises: failed, exit code 1: ValueError: planted" in format_summary(list(results.values()))


def test_timing_suspends_the_descendants_of_other_jobs(run_scripts):
    timed = """
import psutil
wait_for_file('child')
child = psutil.Process(int(open('child').read()))
with client.run_exclusively(1):
    while child.status() != 'stopped':
        time.sleep(0.01)
client.send_result({'status': 'passed', 'child_status': child.status()})
open('done', 'w')
"""
    results = run_scripts({"parent": f"{START_CHILD}wait_for_file('done'); {PASS}", "timed": timed})
    assert get_statuses(results) == {"parent": "passed", "timed": "passed"}
    assert results["timed"]["child_status"] != "stopped"


def test_deadline_kills_descendants_and_names_queued_jobs(run_scripts, tmp_path, monkeypatch):
    # The deadline passes when the child exists, however slow the machine is.
    monkeypatch.setattr(Scheduler, "_get_elapsed_seconds", lambda _self: 1000 if (tmp_path / "child").exists() else 0)
    results = run_scripts({"hangs": f"{START_CHILD}time.sleep(600)", "queued": PASS}, slot_count=1)
    assert get_statuses(results) == {"hangs": "timed out", "queued": "timed out"}
    assert "not started" in results["queued"]["error"]
    with suppress(psutil.NoSuchProcess):
        child = psutil.Process(int((tmp_path / "child").read_text()))
        assert not is_alive(child)


def test_reservations_never_exceed_gpu_memory(run_scripts):
    script = f"client.reserve_memory(6); os.mkdir('held'); time.sleep(0.3); os.rmdir('held'); {PASS}"
    assert set(get_statuses(run_scripts(dict.fromkeys("abc", script))).values()) == {"passed"}


def test_deadlock_skips_the_last_job(run_scripts):
    results = run_scripts(dict.fromkeys(("first", "last"), f"client.reserve_memory(10); {PASS}"))
    assert get_statuses(results) == {"first": "passed", "last": "skipped"}


def test_parts_select_jobs():
    def select_names(*selectors):
        return [job.name for job in select_jobs(selectors, "cuda", [], 24)]

    assert select_names("kernels") == ["crnet-1b-16x1024/lowrank", "cola-1b-16x1024/lowrank"]
    assert select_names("crnet-1b-8x256", "tests") == ["tests", "crnet-1b-8x256/lowrank", "crnet-1b-8x256/transformers"]
    assert "crnet-1b-16x1024/full-rank-none" in select_names(*PARTS)
    with pytest.raises(ValueError, match="--parts kernel is unknown"):
        select_names("kernel")
