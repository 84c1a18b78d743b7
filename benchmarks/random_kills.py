"""Compares a repeatedly killed run with an uninterrupted one: python -m benchmarks.random_kills KILLS RANKS"""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from ds_lowrank.distributed.launcher import LocalLauncher
from tests.cli.support import SMALL_RUN, read_step_records, wait_until
from tests.training.support import assert_same_run


def build_argv(run: Path, steps: int) -> list[str]:
    return ["train", *SMALL_RUN, "--steps", str(steps), "--save-every", "2", "--output", str(run)]


def launch_training(run: Path, steps: int, world_size: int) -> LocalLauncher:
    return LocalLauncher("ds_lowrank", build_argv(run, steps), world_size, "cpu", stdout=subprocess.DEVNULL)


def is_saving(run: Path) -> bool:
    """Whether a shard of a new checkpoint exists. Pruning also renames older checkpoints to *.partial."""
    newest = max((path.name for path in run.glob("checkpoints/step-*")), default="")
    return any(path.parent.name[1:] > f"{newest}.partial" for path in run.glob("checkpoints/.*.partial/rank-*"))


def suspend_ranks(job: LocalLauncher, run: Path, during_save: bool) -> None:
    """Resume and suspend the ranks until `is_saving(run)` equals `during_save`, and leave them suspended."""
    ranks = job.get_ranks()
    while True:
        for rank in ranks:
            rank.suspend()
        while any(rank.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE) for rank in ranks):
            time.sleep(0)
        time.sleep(0.01)  # for a system call in progress
        if is_saving(run) == during_save:
            return
        for rank in ranks:
            rank.resume()
        time.sleep(0.0005)


def kill_repeatedly(run: Path, steps: int, kill_count: int, world_size: int) -> int:
    """Start and kill the run `kill_count` times. Returns the number of kills during a save."""
    generator, mid_save_count = random.Random(0), 0
    for kill in range(kill_count):
        step_count = len(read_step_records(run))
        with launch_training(run, steps, world_size) as job:
            wait_until(lambda step_count=step_count: len(read_step_records(run)) > step_count)
            time.sleep(generator.uniform(0, 0.1))
            suspend_ranks(job, run, during_save=kill % 2 == 1)
        mid_save_count += is_saving(run)
    return mid_save_count


def verify_killed_run(directory: Path, kill_count: int, world_size: int) -> int:
    run, steps = directory / "killed", 20 * kill_count
    mid_save_count = kill_repeatedly(run, steps, kill_count, world_size)
    for path in (run, directory / "uninterrupted"):
        with launch_training(path, steps, world_size) as ranks:
            assert ranks.wait() == 0
    assert_same_run(run, directory / "uninterrupted")
    return mid_save_count


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        count = verify_killed_run(Path(scratch), *map(int, sys.argv[1:]))
    print(f"Bit for bit after {sys.argv[1]} kills, {count} of them in mid-save.")
