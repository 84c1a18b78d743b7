"""A resume keeps every setting that it is not given, and records those that it is."""

import contextlib
import json
from unittest.mock import patch

import pytest
import torch

from ds_lowrank.model import presets
from tests.training.support import (
    SMALL_MODEL,
    assert_same_run,
    call_train,
    list_saved_steps,
    load_last_state,
    load_metrics,
    run_train,
    stop_after_step,
    write_config,
)

pytestmark = pytest.mark.untraced


def read_run_json(run):
    return json.loads((run / "run.json").read_text())


def read_changes(run):
    return [tuple(change.values()) for change in read_run_json(run)["changes"]]


def read_effective_config(run):
    return {key: entry["value"] for key, entry in read_run_json(run)["ds_config"].items()}


def test_resume_with_more_steps_keeps_other_settings(rank_pool, tmp_path):
    settings = {"save_every": 1, "keep": 100, "lr": 1e-4, "weight_decay": 0.2, "precision": "bf16", "clip": 0.3}
    rank_pool(1).run(run_train, tmp_path, steps=3, **settings)
    expected = read_effective_config(tmp_path)
    output = rank_pool(1).run(stop_after_step, 5, tmp_path, steps=1000)
    assert list_saved_steps(tmp_path) == [1, 2, 3, 4, 5]
    assert read_effective_config(tmp_path) == expected
    assert load_metrics(tmp_path)[-1]["lr"] == pytest.approx(1e-4, rel=1e-3)  # and not in a new warm-up of 100 steps
    assert "From step 4, --steps is 1000; it was 3." in output

    output = rank_pool(1).run(call_train, tmp_path, steps=6, lr=5e-5)
    assert "From step 6, --lr is 5e-05; it was 0.0001." in output
    assert read_changes(tmp_path) == [
        (3, "settings.steps", 3, 1000),
        (5, "settings.steps", 1000, 6),
        (5, "ds_config.optimizer.params.lr", 1e-4, 5e-5),
    ]


def test_resume_applies_only_edited_ds_config_keys(rank_pool, tmp_path):
    optimizer = {"type": "AdamW", "params": {"lr": 0.01, "betas": [0.8, 0.9], "weight_decay": 0.1}}
    zero, run = {"stage": 2, "offload_optimizer": {"device": "cpu"}}, tmp_path / "run"
    path = write_config(tmp_path, optimizer=optimizer, zero_optimization=zero, lowrank={"steps": 2, "keep": 5})
    small = {"set": SMALL_MODEL, "seq_len": 16, "global_batch": 4, "eval_data": ()}
    rank_pool(1).run(call_train, run, deepspeed_config=path, lr=0.002, weight_decay=0.3, keep=7, **small)

    optimizer["params"]["weight_decay"] = 0.2
    write_config(tmp_path, optimizer=optimizer, zero_optimization={"stage": 2}, lowrank={"steps": 3, "keep": 5})
    rank_pool(1).run(call_train, run, deepspeed_config=path)
    assert set(read_changes(run)) == {
        (2, "settings.steps", 2, 3),
        (2, "ds_config.optimizer.params.weight_decay", 0.3, 0.2),
        (2, "ds_config.zero_optimization.offload_optimizer.device", "cpu", None),
    }

    assert "Finished" in rank_pool(1).run(call_train, run, deepspeed_config="zero3", steps=4)
    actual = read_effective_config(run)
    assert actual["zero_optimization.stage"] == 3
    assert [actual[f"optimizer.params.{name}"] for name in ("lr", "betas", "weight_decay")] == [0.002, [0.8, 0.9], 0.2]


def train_with_edited_presets(run, **settings):
    edited = presets.SIZES["tiny"]._replace(heads=2, intermediate=64)
    with patch.dict(presets.SIZES, tiny=edited):
        return run_train(run, **settings)


def test_resume_uses_stored_model_after_preset_changes(rank_pool, tmp_path):
    rank_pool(1).run(run_train, tmp_path / "uninterrupted")
    rank_pool(1).run(stop_after_step, 3, tmp_path / "run")
    rank_pool(1).run(train_with_edited_presets, tmp_path / "run", model="crnet-tiny")
    assert_same_run(tmp_path / "run", tmp_path / "uninterrupted")


def call_in_directory(directory, function, *arguments, **settings):
    with contextlib.chdir(directory):
        return function(*arguments, **settings)


def test_resume_resolves_relative_paths_from_another_directory(rank_pool, tmp_path):
    (tmp_path / "text.txt").write_text("".join(f"line {number} of the text\n" for number in range(99)))
    rank_pool(1).run(call_in_directory, tmp_path, stop_after_step, 2, "run", data="*.txt")
    assert "Finished" in str(rank_pool(1).run(call_in_directory, tmp_path / "run", call_train, "."))


def test_resume_with_same_budget_skips_planning(rank_pool, tmp_path):
    assert "chose" in rank_pool(1).run(stop_after_step, 1, tmp_path, budget="1GiB", steps=2)
    assert "chose" not in rank_pool(1).run(call_train, tmp_path, budget="1GiB")
    assert read_changes(tmp_path) == []


@pytest.mark.parametrize(
    ("kind", "option", "state"),
    [("AdamW", {"amsgrad": True}, "max_exp_avg_sq"), ("RMSprop", {"momentum": 0.9}, "momentum_buffer")],
)
def test_resume_accepts_option_that_adds_optimizer_state(rank_pool, tmp_path, kind, option, state):
    run, config = tmp_path / "run", {"zero_optimization": {"stage": 2}}
    path = write_config(tmp_path, optimizer={"type": kind, "params": {"lr": 1e-3}}, **config)
    rank_pool(1).run(run_train, run, deepspeed_config=path, steps=2)
    write_config(tmp_path, optimizer={"type": kind, "params": {"lr": 1e-3, **option}}, **config)
    assert "Finished" in str(rank_pool(1).run(run_train, run, deepspeed_config=path, steps=3))
    actual = load_last_state(run)
    assert actual[f"lm_head.weight|{state}"].abs().sum() > 0
    if "amsgrad" in option:  # the largest since it was added
        assert torch.equal(actual[f"lm_head.weight|{state}"], actual["lm_head.weight|exp_avg_sq"])


def test_dry_run_accepts_world_size(rank_pool, tmp_path):
    output = rank_pool(1).run(run_train, tmp_path / "run", dry_run=True, world_size=64, global_batch=128)
    assert "on 64 × cpu" in output
    assert "impossible with 64 rank" in str(rank_pool(1).run(run_train, tmp_path / "run", dry_run=True, world_size=64))
    assert "goes with --dry-run" in str(rank_pool(1).run(run_train, tmp_path / "run", world_size=2))
    assert not (tmp_path / "run").exists()
