"""Every way in which a run can end, and what is saved by then."""

import contextlib
import io
import math
import os
import signal
import threading
from unittest.mock import patch

import numpy as np
import psutil
import pytest
import torch

from ds_lowrank.data.stored import StoredReader
from ds_lowrank.distributed import process_group
from ds_lowrank.errors import RunError
from ds_lowrank.reporting.console import create_console
from ds_lowrank.runs.divergence import DivergenceMonitor
from ds_lowrank.settings import TrainArguments
from ds_lowrank.training import loop
from ds_lowrank.training.entry import run_training
from tests.cli.support import run_main_in_rank
from tests.training.support import (
    SMALL_RUN,
    assert_same_run,
    call_train,
    list_checkpoint_names,
    list_saved_steps,
    load_metrics,
    on_step,
    run_train,
    stop_after_step,
)

pytestmark = pytest.mark.untraced


@pytest.fixture(scope="module")
def uninterrupted(rank_pool, tmp_path_factory):
    rank_pool(2).run(run_train, run := tmp_path_factory.mktemp("uninterrupted"))
    return run


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGUSR1], ids=lambda number: number.name)
def test_sighup_and_sigusr1_save_checkpoint(rank_pool, tmp_path, number):
    assert "Stopped at step 2" in rank_pool(1).run(stop_after_with_default_handler, 2, tmp_path, number)
    assert list_saved_steps(tmp_path) == [2]


def stop_after_with_default_handler(step, output, number):
    signal.signal(number, signal.SIG_DFL)  # the tests may run under nohup
    return stop_after_step(step, output, number)


def train_with_closing_pipe(step, output):
    read_fd, write_fd = os.pipe()
    flags = TrainArguments.from_values(output=output, **SMALL_RUN)
    with (
        contextlib.suppress(BrokenPipeError),
        os.fdopen(write_fd, "w") as pipe,
        on_step(step, lambda _: os.close(read_fd)),
    ):
        run_training(flags, create_console(pipe, quiet=process_group.get_rank() > 0))


def test_closed_pipe_saves_checkpoint(rank_pool, tmp_path):
    rank_pool(2).run(train_with_closing_pipe, 2, tmp_path)
    assert list_saved_steps(tmp_path) == [len(load_metrics(tmp_path))] == [3]


def train_with_failure(step, failure, output, **settings):
    def raise_failure(engine):
        if failure == "memory":
            torch.empty(1 << 60, dtype=torch.uint8)
        elif failure == "bug":
            raise KeyError("a bug")
        elif failure == "update":
            engine.basic_optimizer.register_step_post_hook(lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
        elif failure == "nan":
            engine.backward = lambda loss, backward=engine.backward: backward(loss * math.nan)

    with on_step(step, raise_failure), contextlib.suppress(KeyError):
        return run_train(output, **settings)


@pytest.mark.parametrize("failure", ["memory", "bug"])
def test_error_outside_update_saves_last_step(rank_pool, tmp_path, uninterrupted, failure):
    error = rank_pool(2).run(train_with_failure, 4, failure, tmp_path)
    assert failure == "bug" or "lower --micro-batch" in str(error)
    assert list_saved_steps(tmp_path) == [3]
    rank_pool(2).run(call_train, tmp_path)
    assert_same_run(tmp_path, uninterrupted)


def test_error_inside_update_saves_nothing_and_run_restarts(rank_pool, tmp_path, uninterrupted):
    assert "Out of memory" in str(rank_pool(2).run(train_with_failure, 3, "update", tmp_path))
    assert not (tmp_path / "checkpoints").exists()
    rank_pool(2).run(call_train, tmp_path)
    assert_same_run(tmp_path, uninterrupted)


def train_with_failing_reader(position, failure, output):
    released = threading.Event()

    def take(reader, count, real=StoredReader.take):
        if reader.state_dict()["position"] < position:
            return real(reader, count)
        if failure == "stalls":
            while len(load_metrics(output) if (output / "metrics.jsonl").exists() else ()) < 3:
                released.wait(0.01)
            os.kill(os.getpid(), signal.SIGTERM)
            released.wait()
        raise KeyError("the source is gone")

    try:
        with patch.object(StoredReader, "take", take):
            return run_train(output)
    finally:
        released.set()


@pytest.mark.parametrize(("failure", "message"), [("fails", "the source is gone"), ("stalls", "Stopped at step 3")])
def test_reader_failure_stops_all_ranks_and_saves_last_step(rank_pool, tmp_path, uninterrupted, failure, message):
    assert message in str(rank_pool(2).run(train_with_failing_reader, 12, failure, tmp_path))
    assert list_saved_steps(tmp_path) == [3]
    rank_pool(2).run(call_train, tmp_path)
    assert_same_run(tmp_path, uninterrupted)


def train_streamed_with_signal(output, number):
    """Sends signal `number` to rank 0's subprocesses during step 2 and, unless it is SIGKILL, to rank 0 too."""

    def send_signals(_engine):
        if process_group.get_rank() == 0:
            children = psutil.Process().children()
            [reader_process] = [child for child in children if "run_subprocess" in str(child.cmdline())]
            reader_process.send_signal(number)
            if number != signal.SIGKILL:
                signal.raise_signal(number)

    with on_step(2, send_signals):
        return run_train(output, stream=True)


def test_streamed_run_resumes_after_reader_process_is_signaled(rank_pool, tmp_path):
    rank_pool(2).run(run_train, tmp_path / "uninterrupted", stream=True)
    for number, message in [(signal.SIGTERM, "Stopped at step 2"), (signal.SIGKILL, "killed by SIGKILL")]:
        output = tmp_path / number.name
        assert message in str(rank_pool(2).run(train_streamed_with_signal, output, number))
        assert list_saved_steps(output) == [len(load_metrics(output))]
        rank_pool(2).run(call_train, output)
        assert_same_run(output, tmp_path / "uninterrupted")


def train_with_moved_validation(output, path):
    with on_step(2, lambda _: process_group.get_rank() or path.rename(path.with_name("moved"))):
        try:
            return run_train(output, eval_data=str(path), eval_every=4, token_dtype="uint16")
        except OSError as error:
            return error


def test_missing_validation_data_saves_last_step(rank_pool, tmp_path):
    np.arange(200, dtype=np.uint16).tofile(path := tmp_path / "valid.bin")
    assert "valid.bin" in str(rank_pool(2).run(train_with_moved_validation, tmp_path / "run", path))
    assert list_saved_steps(tmp_path / "run") == [len(load_metrics(tmp_path / "run"))] == [4]
    assert rank_pool(1).run(run_main_in_rank, ["train", "--output", "run"], tmp_path) == 2
    assert rank_pool(1).run(run_main_in_rank, ["train", "--output", "run", "--no-eval-data"], tmp_path) == 0
    assert list_saved_steps(tmp_path / "run") == [4, 6]


def gather_rank_sequences(output):
    seen = []

    def accumulate_gradients(engine, sequences, *others, real=loop.accumulate_gradients):
        seen.append(sequences.copy())
        return real(engine, sequences, *others)

    with patch.object(loop, "accumulate_gradients", accumulate_gradients):
        run_train(output, steps=3)
    return process_group.run_and_all_gather(lambda: np.stack(seen))


def test_ranks_receive_disjoint_sequences(rank_pool, tmp_path):
    (expected,) = rank_pool(1).run(gather_rank_sequences, tmp_path / "one")
    for rank, actual in enumerate(rank_pool(2).run(gather_rank_sequences, tmp_path / "two")):
        np.testing.assert_array_equal(actual, expected[:, rank::2])


@pytest.mark.parametrize("stage", [0, 3])
def test_consecutive_skipped_steps_end_run_with_healthy_checkpoint(rank_pool, tmp_path, stage):
    error = rank_pool(2).run(
        train_with_failure, 3, "nan", tmp_path, zero_stage=stage, save_every=1, keep=1, max_skipped=3
    )
    assert isinstance(error, RunError)
    assert "3 steps in a row" in str(error)
    assert [record["skipped"] for record in load_metrics(tmp_path)] == [False, False, True, True, True]
    assert list_saved_steps(tmp_path) == [1, 2]  # step 2's weights never gave a finite gradient


def test_run_ending_in_skipped_steps_raises(rank_pool, tmp_path):
    for error in (rank_pool(1).run(train_with_failure, 2, "nan", tmp_path), rank_pool(1).run(call_train, tmp_path)):
        assert isinstance(error, RunError)
        assert "The last 5 steps had a non-finite gradient" in str(error)


def capture_stderr(function, *arguments, **settings):
    with contextlib.redirect_stderr(errors := io.StringIO()):
        return function(*arguments, **settings), errors.getvalue()


def test_diverged_run_warns_and_retains_healthy_checkpoint(rank_pool, tmp_path):
    rank_pool(1).run(run_train, tmp_path, steps=4, save_every=1)
    error, warnings = rank_pool(1).run(capture_stderr, call_train, tmp_path, steps=14, lr=1.0)
    assert "The loss has diverged" in warnings
    assert "The loss diverged at step 6" in str(error)
    assert max(record["loss"] for record in load_metrics(tmp_path)) > 10
    assert list_saved_steps(tmp_path) == [4, 13, 14]

    assert "Rolling back to step 4" in rank_pool(1).run(call_train, tmp_path, lr=1e-3)
    assert max(record["loss"] for record in load_metrics(tmp_path)) < 6
    assert list_checkpoint_names(tmp_path)[:2] == ["diverged-step-000000013", "diverged-step-000000014"]
    assert len((tmp_path / "logs/diverged-metrics.jsonl").read_text().splitlines()) == 14


def test_lower_lr_recovers_failed_fp16_run(rank_pool, tmp_path):
    settings = {"precision": "fp16", "save_every": 1, "lr": 1.0, "warmup_steps": 0, "steps": 20, "max_skipped": 4}
    assert "lower --lr" in str(rank_pool(1).run(run_train, tmp_path, **settings))
    assert "Finished" in str(rank_pool(1).run(call_train, tmp_path, lr=3e-3))
    assert load_metrics(tmp_path)[-1]["loss"] < load_metrics(tmp_path)[0]["loss"]


@pytest.mark.parametrize("seed", range(5))
def test_divergence_monitor_ignores_spike_and_detects_sustained_increase(seed):
    losses = 2 + 8 * np.exp(-np.arange(600) / 50) + np.random.default_rng(seed).normal(0, 0.25, 600)
    losses[300:303] += 3
    losses[500:] += 2.5
    monitor = DivergenceMonitor()
    for step, loss in enumerate(losses, 1):
        monitor.add_step(step, loss, skipped=False)
        assert monitor.diverged_at == (501 if step >= 505 else None)
    assert monitor.last_healthy_step == 499
