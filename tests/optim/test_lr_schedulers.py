"""--schedule matches transformers' learning rates, and resuming with more steps moves the decay of wsd."""

import random

import pytest
import torch
import transformers

from ds_lowrank.config.optimization import get_decay_steps, get_warmup_steps
from ds_lowrank.errors import UserError
from ds_lowrank.optim.lr_scheduler import WarmupDecayScheduler
from tests.config.test_ds_config import resolve_user_config
from tests.training.support import assert_same_run, call_train, load_metrics, run_train, stop_after_step

USER_CONFIG = {"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 4}}}


def collect_lrs(factory, steps):
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    scheduler, lrs = factory(optimizer), []
    for _ in range(steps):
        lrs.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return lrs


@pytest.mark.parametrize("name", ["wsd", "linear", "constant"])
@pytest.mark.parametrize("seed", range(4))
def test_lrs_match_transformers_without_zero_lr(name, seed):
    warmup, stable, decay = (random.Random(seed * 3 + n).randrange(n // 2, 9) for n in range(3))
    steps = warmup + stable + decay
    job = resolve_user_config(schedule=name, steps=steps, warmup_steps=warmup, decay_steps=decay).job
    durations = get_warmup_steps(job), get_decay_steps(job), steps
    actual = collect_lrs(lambda optimizer: WarmupDecayScheduler(optimizer, *durations, cosine=False), steps)
    references = {
        "wsd": lambda optimizer: transformers.get_wsd_schedule(optimizer, warmup, decay, steps, decay_type="linear"),
        "linear": lambda optimizer: transformers.get_linear_schedule_with_warmup(optimizer, warmup, steps),
        "constant": lambda optimizer: transformers.get_constant_schedule_with_warmup(optimizer, warmup),
    }
    expected = collect_lrs(references[name], steps)
    assert actual == pytest.approx(expected[1 : warmup + 1] + expected[warmup:])  # transformers starts at 0


def test_resume_with_more_steps_moves_decay(rank_pool, tmp_path):
    settings = {"schedule": "wsd", "lr": 0.01, "decay_steps": 4}
    rank_pool(1).run(run_train, tmp_path / "uninterrupted", steps=20, warmup_steps=1, **settings)
    rank_pool(1).run(stop_after_step, 5, tmp_path / "run", steps=10, **settings)
    assert "may increase" not in rank_pool(1).run(call_train, tmp_path / "run", steps=20)
    lrs = [record["lr"] for record in load_metrics(tmp_path / "run")]
    assert lrs == pytest.approx([0.01] * 17 + [0.0075, 0.005, 0.0025])
    assert_same_run(tmp_path / "run", tmp_path / "uninterrupted")
    assert "may increase" in rank_pool(1).run(call_train, tmp_path / "run", steps=30, dry_run=True)


def test_ignored_schedule_settings_are_reported():
    config = resolve_user_config(USER_CONFIG, schedule="cosine").config
    assert config.get("scheduler") is None
    assert "scheduler has no effect: --schedule is cosine" in " ".join(config.notes)
    assert "--decay-steps has no effect" in " ".join(resolve_user_config(USER_CONFIG, decay_steps=5).config.notes)
    assert "--decay-steps has no effect" in " ".join(resolve_user_config(decay_steps=5).config.notes)
    assert get_warmup_steps(resolve_user_config(schedule="wsd", steps=50, decay_steps=50).job) == 0
    with pytest.raises(UserError, match="do not fit in --steps 50"):
        resolve_user_config(schedule="wsd", steps=50, decay_steps=48, warmup_steps=3)
