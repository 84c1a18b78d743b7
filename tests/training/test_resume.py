"""Checkpoints: exact resumes, other layouts, corruption and rejected resumes."""

import os
import resource
import shutil

import pytest
from filelock import FileLock

from ds_lowrank.distributed import process_group
from ds_lowrank.errors import RunError
from tests.training.support import (
    SMALL_MODEL,
    assert_close_state,
    assert_rejected,
    assert_same_run,
    call_train,
    list_checkpoint_names,
    load_metrics,
    run_train,
    stop_after_step,
    write_config,
)

pytestmark = pytest.mark.untraced


@pytest.mark.parametrize(
    "settings",
    [
        *({"zero_stage": stage, "precision": precision} for stage in range(4) for precision in ("fp32", "bf16")),
        {"deepspeed_config": "zero2-offload", "precision": "bf16"},
        {"deepspeed_config": "zero3-offload"},
        {"deepspeed_config": "zero3-lean"},
        {"zero_stage": 3, "set": (*SMALL_MODEL, "learn_beta=false", "tie_word_embeddings=true"), "precision": "bf16"},
        {"stream": True, "micro_batch": 1},
    ],
    ids=lambda settings: "-".join(str(value)[:14] for value in settings.values()),
)
def test_resume_is_bit_identical(rank_pool, tmp_path, settings):
    rank_pool(2).run(run_train, tmp_path / "expected", **settings)
    assert "Stopped at step 3" in rank_pool(2).run(stop_after_step, 3, tmp_path / "resumed", **settings)
    assert "Resuming from step 3" in rank_pool(2).run(call_train, tmp_path / "resumed")
    assert_same_run(tmp_path / "resumed", tmp_path / "expected")


@pytest.mark.parametrize(
    "config",
    [
        {"fp16": {"enabled": True, "initial_scale_power": 19, "loss_scale_window": 2, "hysteresis": 1}},
        {"bf16": {"enabled": True}, "zero_optimization": {"stage": 1}, "data_types": {"grad_accum_dtype": "fp32"}},
        {
            "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}},
            "optimizer": {"type": "SGD", "params": {"lr": 0.1, "momentum": 0.9}},
            "scheduler": {"type": "WarmupCosineLR", "params": {"total_num_steps": "auto", "warmup_num_steps": 2}},
        },
    ],
    ids=["loss-scale", "fp32-accumulation", "momentum-and-scheduler"],
)
def test_resume_restores_loss_scale_momentum_and_scheduler(rank_pool, tmp_path, config):
    settings = {"deepspeed_config": write_config(tmp_path, **config), "steps": 10}
    rank_pool(2).run(run_train, tmp_path / "expected", **settings)
    rank_pool(2).run(stop_after_step, 5, tmp_path / "resumed", **settings)
    (tmp_path / "ds_config.json").unlink()
    rank_pool(2).run(call_train, tmp_path / "resumed")
    assert_same_run(tmp_path / "resumed", tmp_path / "expected")
    assert 0 < sum(record["skipped"] for record in load_metrics(tmp_path / "expected")) < 10 or "fp16" not in config


def test_resume_drops_truncated_metrics_line(rank_pool, stopped):
    os.truncate(path := stopped / "metrics.jsonl", path.stat().st_size - 10)
    rank_pool(1).run(run_train, stopped)
    assert [record["step"] for record in load_metrics(stopped)][:4] == [1, 2, 4, 5]


@pytest.mark.parametrize(
    ("saver", "loader"), [((2, 3), (1, 0)), ((1, 0), (2, 3)), ((2, 2), (1, 3)), ((1, 3), (2, 1))], ids=str
)
def test_resume_on_other_world_size_and_stage(rank_pool, tmp_path, saver, loader):
    batch = {"global_batch": None, "micro_batch": 2}
    rank_pool(saver[0]).run(run_train, tmp_path / "expected", zero_stage=saver[1], **batch)
    rank_pool(saver[0]).run(stop_after_step, 3, tmp_path / "resumed", zero_stage=saver[1], **batch)
    rank_pool(loader[0]).run(run_train, tmp_path / "resumed", zero_stage=loader[1], **batch)
    for actual, expected in zip(load_metrics(tmp_path / "resumed"), load_metrics(tmp_path / "expected"), strict=True):
        assert (actual["tokens"], actual["lr"]) == (expected["tokens"], expected["lr"])
        assert actual["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    assert_close_state(tmp_path / "resumed", tmp_path / "expected")


def flip_bit(path):
    data = bytearray(path.read_bytes())
    data[-9] ^= 1
    path.write_bytes(data)


@pytest.fixture(scope="module")
def finished_run(rank_pool, tmp_path_factory):
    rank_pool(2).run(run_train, run := tmp_path_factory.mktemp("finished"), save_every=2)
    return run


@pytest.mark.parametrize(
    ("file", "corrupt"),
    [
        ("rank-00001.safetensors", lambda path: os.truncate(path, 1000)),
        ("rank-00000.safetensors", flip_bit),
        ("rank-00001.safetensors", os.remove),
        ("manifest.json", lambda path: path.write_text(path.read_text().replace('"tokens": 3', '"tokens": 4'))),
        ("manifest.json", lambda path: os.truncate(path, 50)),
    ],
)
def test_resume_falls_back_to_valid_checkpoint(rank_pool, finished_run, tmp_path, file, corrupt):
    run = shutil.copytree(finished_run, tmp_path / "run")
    assert list_checkpoint_names(run) == ["step-000000004", "step-000000006"]
    corrupt(run / "checkpoints" / "step-000000006" / file)
    assert "Resuming from step 4" in rank_pool(2).run(run_train, run, save_every=2)
    assert list_checkpoint_names(run) == ["damaged-step-000000006", "step-000000004", "step-000000006"]
    assert_same_run(run, finished_run)


@pytest.fixture(scope="module")
def stopped_template(rank_pool, tmp_path_factory):
    rank_pool(1).run(stop_after_step, 3, run := tmp_path_factory.mktemp("stopped"))
    return run


@pytest.fixture
def stopped(stopped_template, tmp_path):
    return shutil.copytree(stopped_template, tmp_path / "run")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"set": (*SMALL_MODEL, "rank=4")}, "rank was 8, and is now 4"),
        ({"model": "cola-tiny"}, "projection"),
        ({"data": "demo-validation"}, "corpus or tokenizer"),
        ({"seed": 1}, "seed"),
        ({"seq_len": 8}, "seq_len"),
    ],
)
def test_resume_rejects_changed_identity(rank_pool, stopped, settings, cause):
    assert_rejected(rank_pool, stopped, cause, **settings)


def test_train_rejects_locked_directory(rank_pool, stopped):
    with FileLock(stopped / "run.lock"):
        assert_rejected(rank_pool, stopped, "Another run is using")


def test_train_rejects_directory_with_other_files(rank_pool, tmp_path):
    (tmp_path / "metrics.jsonl").write_text("mine")
    assert_rejected(rank_pool, tmp_path, "is not a run")


def test_resume_rejects_run_without_valid_checkpoint(rank_pool, stopped):
    flip_bit(stopped / "checkpoints" / "step-000000003" / "rank-00000.safetensors")
    assert_rejected(rank_pool, stopped, "Every checkpoint")


@pytest.mark.parametrize("moved_path", ["checkpoints", "checkpoints/step-000000003"])
def test_resume_rejects_run_with_moved_checkpoints(rank_pool, stopped, moved_path):
    shutil.move(stopped / moved_path, stopped.parent / "elsewhere")
    assert_rejected(rank_pool, stopped, "Restore the checkpoints")


def test_resume_reports_newer_checkpoint_format(rank_pool, stopped):
    manifest = stopped / "checkpoints" / "step-000000003" / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"format_version": 1', '"format_version": 2'))
    assert_rejected(rank_pool, stopped, "Upgrade ds-lowrank")


def test_finished_run_resumes_only_with_more_steps(rank_pool, tmp_path):
    rank_pool(1).run(run_train, tmp_path, steps=2)
    assert "already reached step 2" in rank_pool(1).run(run_train, tmp_path, steps=2)
    rank_pool(1).run(run_train, tmp_path, steps=3)
    assert [record["step"] for record in load_metrics(tmp_path)] == [1, 2, 3]


def train_with_file_size_limit(output, **settings):
    """Train with RLIMIT_FSIZE below a shard's size on the last rank, which simulates a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000 if process_group.get_rank() else limits[0], limits[1]))
    try:
        return run_train(output, **settings)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_failed_save_retains_previous_checkpoint(rank_pool, finished_run, tmp_path):
    rank_pool(2).run(stop_after_step, 2, run := tmp_path / "full", keep=1)
    error = rank_pool(2).run(train_with_file_size_limit, run, keep=1)
    assert isinstance(error, RunError)
    assert "Cannot save" in str(error)
    assert list_checkpoint_names(run) == ["step-000000002"]
    assert "Finished" in str(rank_pool(2).run(run_train, run, keep=1))
    assert_same_run(run, finished_run)


def test_failed_background_save_ends_run(rank_pool, tmp_path):
    error = rank_pool(2).run(train_with_file_size_limit, tmp_path, save_every=2, steps=10_000)
    assert "Cannot save" in str(error)
    assert list_checkpoint_names(tmp_path) == []
    assert len(load_metrics(tmp_path)) <= 4
