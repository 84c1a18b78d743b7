from pathlib import Path

import pytest

from ds_lowrank.cli import main
from ds_lowrank.config.merge import create_model_config, merge_config
from ds_lowrank.model import LowRankConfig
from ds_lowrank.model.counts import count_parameters_and_flops
from ds_lowrank.settings import JobConfig

RECIPES = sorted(path.stem for path in Path(__file__).parents[2].glob("recipes/*.json"))
OFFLINE = ["--data", "demo", "--eval-data", "demo-validation", "--tokenizer", "bytes"]


@pytest.mark.parametrize("name", RECIPES)
def test_recipe_passes_dry_run_and_matches_preset_size(name, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    assert main(["train", "--deepspeed_config", f"recipes/{name}.json", *OFFLINE, "--dry-run", "--output", "run"]) == 0
    assert ("64 × 8192" if "olmo" in name else "512 × 256") in capfd.readouterr().out
    assert not list(tmp_path.iterdir())
    merged = merge_config(JobConfig(deepspeed_config=name))
    assert merged.job.optimizer == "adamw" or merged.config.get("optimizer.type") == "AdamW"
    actual = count_parameters_and_flops(merged.build_model_config(), 256)
    assert actual == count_parameters_and_flops(LowRankConfig.from_preset(name), 256)


def test_olmo_recipes_differ_only_in_projection():
    full, cola = (merge_config(JobConfig(deepspeed_config=f"{name}-olmo-190m")) for name in ("full", "cola"))
    assert full.config.values == cola.config.values
    assert full.job == cola.job.with_overrides(model=full.job.model, deepspeed_config=full.job.deepspeed_config)
    assert create_model_config(cola.job).to_full_rank().to_dict() == create_model_config(full.job).to_dict()


def test_set_flag_merges_with_recipe_fields():
    merged = merge_config(JobConfig(deepspeed_config="cola-olmo-190m", set=("z_loss=0", "rank=8")))
    model = create_model_config(merged.job)
    assert (model.sliding_window, model.z_loss, model.rank) == (4096, 0, 8)


@pytest.mark.parametrize("name", RECIPES)
def test_recipe_leaves_micro_batch_unset_and_selects_zero_stage(name):
    merged = merge_config(JobConfig(deepspeed_config=name))
    assert merged.job.micro_batch is None
    assert merged.config.get("zero_optimization.stage") == (3 if name.endswith(("7b", "13b")) else 1)
