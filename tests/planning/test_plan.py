import json

import pytest

from ds_lowrank.cli import main
from ds_lowrank.config.merge import create_model_config
from ds_lowrank.model.presets import PRESETS
from ds_lowrank.planning.candidates import summarize_config
from ds_lowrank.planning.memory_requirements import estimate_required_bytes
from ds_lowrank.planning.plan import find_largest_model, list_model_sizes
from ds_lowrank.planning.search import iter_candidates, select_config
from ds_lowrank.planning.step_time import estimate_step_seconds
from ds_lowrank.settings import JobConfig
from tests.cli.support import run_main_in_rank
from tests.planning.support import create_context
from tests.training.support import SMALL_MODEL, load_metrics, run_train

JOB = ["--set", *SMALL_MODEL, "--seq-len", "64", "--global-batch", "8", "--device", "cpu"]


def run_plan(capfd, *argv):
    exit_code = main(["plan", "--json", *map(str, argv)])
    printed = capfd.readouterr()
    return exit_code, json.loads(printed.out) if printed.out else None, printed.err


def test_plan_itemizes_model_larger_than_host(capfd):
    cluster = ["--world-size", 64, "--device", "cuda", "--deepspeed_config", "zero3-offload"]
    exit_code, result, _ = run_plan(capfd, "--model", "crnet-13b", "--micro-batch", 1, *cluster)
    assert exit_code == 0
    assert sum(result["items"].values()) == result["peak_bytes"] < result["needed_bytes"]
    assert result["host_items"]["optimizer"] == pytest.approx(12 * 5282.98e6 / 64, rel=1e-4)
    assert result["host_bytes"] < result["baselines"]["full_rank_checkpoint"]["host_bytes"]


def test_search_selects_fastest_config_within_budget():
    context = create_context(set=SMALL_MODEL, seq_len=64, global_batch=2, device="cpu")
    options = [context.resolve_config(changes) for changes in iter_candidates(context, 2)]
    costs = sorted((estimate_required_bytes(option), estimate_step_seconds(option, None)) for option in options)
    for budget, _ in (costs[0], costs[len(costs) // 2], costs[-1]):
        selected, remedies = select_config(context, budget)
        assert (remedies, selected.global_batch) == (None, 2)
        assert estimate_step_seconds(selected, None) == min(seconds for size, seconds in costs if size <= budget)


def test_search_offloads_only_if_nothing_else_fits():
    fields = ["num_hidden_layers=4"]
    context = create_context(model="crnet-60m", set=fields, seq_len=1024, global_batch=1, device="cuda")
    options = map(context.resolve_config, iter_candidates(context, 1))
    min_bytes = min(estimate_required_bytes(option) for option in options if not summarize_config(option)["offload"])
    assert not summarize_config(select_config(context, min_bytes)[0])["offload"]
    assert summarize_config(select_config(context, min_bytes - 1)[0])["offload"]


@pytest.mark.parametrize("family", ["llama", "olmo"])
@pytest.mark.parametrize("projection", ["full", "cola", "crnet"])
def test_model_sizes_include_presets_and_ascend(projection, family):
    sizes = list_model_sizes(projection, family)
    assert {name for name, changes in sizes if not changes} == {
        name for name in PRESETS if name.startswith(projection) and ("olmo" in name) == (family == "olmo")
    }
    models = [create_model_config(JobConfig(model=name, set=changes)) for name, changes in sizes]
    for field in ("hidden_size", "num_hidden_layers"):
        assert (values := [getattr(model, field) for model in models]) == sorted(values)
    assert all(model.head_dim in (32, 48, 64, 128) for model in models)


def test_largest_model_fits_and_next_size_does_not(capfd, tmp_path):
    cluster = ["--model", "cola-tiny", "--device", "cuda", "--world-size", 8, "--micro-batch", 1, "--zero-stage", 3]
    _, result, _ = run_plan(capfd, *cluster, "--budget", "3GiB", "--largest", "--output", tmp_path / "ds.json")
    assert (result["fits"], result["settings"]["offload"]) == (True, [])
    block, sizes = json.loads((tmp_path / "ds.json").read_text())["lowrank"], list_model_sizes("cola", "llama")
    name, changes = sizes[sizes.index((block["model"], tuple(block["set"]))) + 1]
    fields = ["--set", *changes] if changes else []
    assert run_plan(capfd, *cluster, "--model", name, *fields)[1]["needed_bytes"] > 3 << 30
    assert "needs --budget" in run_plan(capfd, "--largest")[2]


def test_largest_model_keeps_explicit_fields():
    fields = ("num_key_value_heads=8", "num_hidden_layers=2")
    model = find_largest_model(create_context(model="full-7b", set=fields, device="cuda", budget="8GiB")).model
    assert (model.num_key_value_heads, model.num_hidden_layers, model.hidden_size > 1024) == (8, 2, True)


@pytest.mark.parametrize("world_size", [1, 2])
def test_planned_ds_config_trains_within_budget(rank_pool, capfd, tmp_path, world_size):
    budget = ["--budget", "2MiB", "--world-size", world_size, "--steps", 3, "--output", tmp_path / "ds.json"]
    _, result, _ = run_plan(capfd, *JOB, *budget)
    assert result["fits"]
    argv = ["train", f"--deepspeed_config={tmp_path}/ds.json", "--eval-tokens=9", f"--output={tmp_path}/run"]
    assert rank_pool(world_size).run(run_main_in_rank, argv) == 0
    record = load_metrics(tmp_path / "run")[-1]
    assert (record["tokens"], record["memory"]["traced_peak_bytes"]) == (3 * 8 * 64, result["peak_bytes"])
    assert record["memory"]["peak_bytes"] <= 2 * 2**20


def test_train_plans_for_budget(rank_pool, tmp_path):
    printed = rank_pool(1).run(run_train, tmp_path, budget="2MiB", seq_len=64, global_batch=8, steps=3)
    assert "For 2.0 MiB, chose" in printed
    assert max(record["memory"]["peak_bytes"] for record in load_metrics(tmp_path)) <= 2 * 2**20


def test_plan_lists_remedies_if_nothing_fits(capfd, tmp_path):
    exit_code, result, message = run_plan(capfd, *JOB, "--budget", "800KiB", "--output", tmp_path / "ds.json")
    assert (exit_code, result["fits"]) == (1, False)
    assert "The closest needs" in message
    assert "would fit with --" in message
    assert not (tmp_path / "ds.json").exists()


def test_baselines_get_separate_search_under_budget(capfd, tmp_path):
    job = ["--model", "crnet-350m", "--set", "num_hidden_layers=12", "--card", "a100", "--world-size", 8]
    job += ["--micro-batch", 1, "--recompute", "lowrank", "--steps", 1000]
    planned = run_plan(capfd, *job, "--zero-stage", 1)[1]
    assert planned["predicted_run_seconds"] == pytest.approx(1000 * planned["predicted_step_seconds"])
    assert planned["predicted_step_seconds"] > planned["settings"]["seq_len"] / planned["predicted_tokens_per_second"]
    budget = planned["needed_bytes"]
    assert planned["baselines"]["full_rank_checkpoint"]["needed_bytes"] > budget
    result = run_plan(capfd, *job, "--budget", f"{budget}B", "--output", tmp_path / "ds.json")[1]
    baseline = result["baselines"]["full_rank_checkpoint"]
    assert baseline["needed_bytes"] <= budget
    assert baseline["settings"]["zero_stage"] > 1 >= result["settings"]["zero_stage"]


def test_plan_rejects_unitless_budget_and_existing_output(capfd, tmp_path):
    assert "24 is ambiguous" in run_plan(capfd, "--budget", 24)[2]
    (tmp_path / "mine.json").write_text("{}")
    assert run_plan(capfd, *JOB, "--output", tmp_path / "mine.json")[0] == 2
    assert (tmp_path / "mine.json").read_text() == "{}"
