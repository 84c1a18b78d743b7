"""A new run from a run, a checkpoint, an export or a transformers model."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from ds_lowrank.cli import main
from ds_lowrank.data import DataSpec, load_tokenizer, open_corpus
from ds_lowrank.data.tokenizer import train_tokenizer
from ds_lowrank.errors import UserError
from ds_lowrank.pretrained.source import open_model
from tests.cli.support import run_main_in_rank
from tests.config.test_ds_config import resolve_user_config
from tests.training.support import (
    ZERO3_NO_REUSE,
    assert_close_state,
    assert_rejected,
    assert_same_run,
    call_train,
    load_last_state,
    load_metrics,
    read_files,
    run_train,
    stop_after_step,
    write_config,
)

pytestmark = pytest.mark.untraced
CONSTANT_LR = {"schedule": "constant", "warmup_steps": 0}
ONE_STEP = {"seq_len": 16, "global_batch": 4, "steps": 1, "eval_data": ()}
SHAPE = {"vocab_size": 260, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}


def read_started_from(run):
    return json.loads((run / "run.json").read_text())["started_from"]


def save_hf_model(directory, kind="llama", **fields):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **SHAPE | fields))
    model.save_pretrained(directory, max_shard_size="60KB")
    load_tokenizer("bytes").save_pretrained(directory)
    return model


@pytest.fixture(scope="module")
def source(rank_pool, tmp_path_factory):
    """Four steps at a constant rate, with a checkpoint after two."""
    run = tmp_path_factory.mktemp("source") / "run"
    rank_pool(1).run(run_train, run, steps=4, keep_every=2, lr=0.01, weight_decay=0.2, seed=3, **CONSTANT_LR)
    return run


@pytest.mark.parametrize(("world_size", "stage"), [(1, 0), (2, 2), (2, 3)])
def test_branch_with_same_settings_repeats_source(rank_pool, source, tmp_path, world_size, stage):
    """The branch must inherit the weights, optimizer state, learning rate, batch size and data position."""
    before, branch = read_files(source), tmp_path / "branch"
    config = write_config(tmp_path, zero_optimization={"stage": stage, **(ZERO3_NO_REUSE if stage == 3 else {})})
    checkpoint = str(source / "checkpoints/step-000000002")
    settings = {"continue_data": True, "steps": 2, "deepspeed_config": config, "eval_tokens": 64} | CONSTANT_LR
    printed = rank_pool(world_size).run(call_train, branch, init_from=checkpoint, **settings)
    assert "at step 2, with its optimizer state" in printed
    assert "--lr 0.01" in printed
    expected = [record["loss"] for record in load_metrics(source)[2:]]
    assert [record["loss"] for record in load_metrics(branch)] == pytest.approx(expected, 1e-5)
    assert_close_state(branch, source)
    assert read_files(source) == before
    assert read_started_from(branch)["step"] == 2


@pytest.mark.parametrize(
    ("kind", "world_size", "settings"),
    [("llama", 2, {"zero_stage": 3}), ("qwen3", 1, {"zero_stage": 0, "precision": "bf16"}), ("olmo2", 1, {})],
)
def test_init_from_hf_model_starts_at_its_loss(rank_pool, tmp_path, kind, world_size, settings):
    model = save_hf_model(tmp_path / "model", kind, tie_word_embeddings=kind == "llama", eos_token_id=256, head_dim=8)
    run = tmp_path / "run"
    assert "fresh" in rank_pool(world_size).run(
        call_train, run, init_from=str(tmp_path / "model"), lr=0, **ONE_STEP, **settings
    )
    ids = torch.from_numpy(open_corpus(DataSpec(("demo",))).training_rows(16, 0).take(4).astype(np.int64))
    tolerance = 1e-2 if "precision" in settings else 1e-5
    assert load_metrics(run)[0]["loss"] == pytest.approx(model(input_ids=ids, labels=ids).loss.item(), tolerance)
    masters = load_last_state(run)
    for name, parameter in model.named_parameters():  # and not rounded to the precision of the run
        assert torch.equal(masters[f"{name}|weight"], parameter.flatten())


def test_context_extension_resumes_without_source(rank_pool, source, tmp_path):
    assert main(["export", str(source), "--output", str(tmp_path / "model")]) == 0
    settings = ONE_STEP | {"init_from": str(tmp_path / "model"), "steps": 4, "seq_len": 64}
    settings["set"] = ("rope_scaling={rope_type: 'yarn', factor: 4}",)
    rank_pool(1).run(run_train, tmp_path / "expected", **settings)
    rank_pool(1).run(stop_after_step, 2, tmp_path / "run", **settings)
    shutil.rmtree(tmp_path / "model")
    assert "Resuming from step 2" in str(rank_pool(1).run(run_train, tmp_path / "run", **settings))
    assert_same_run(tmp_path / "run", tmp_path / "expected")
    assert read_started_from(tmp_path / "run") == read_started_from(tmp_path / "expected")
    rope = json.loads((tmp_path / "run/run.json").read_text())["model"]["rope_parameters"]
    assert (rope["factor"], rope["original_max_position_embeddings"]) == (4, 16)
    assert_rejected(
        rank_pool, tmp_path / "run", "holds a run that started from", **settings | {"init_from": str(source)}
    )


def test_run_without_checkpoint_restarts_from_source(rank_pool, source, tmp_path):
    copy, run = shutil.copytree(source, tmp_path / "source"), tmp_path / "run"
    rank_pool(1).run(call_train, run, init_from=str(copy), **ONE_STEP)
    expected = load_last_state(run)
    shutil.rmtree(run / "checkpoints")
    (run / "metrics.jsonl").unlink()
    copy.rename(tmp_path / "moved")
    assert "needs its source" in str(rank_pool(1).run(call_train, run))
    (tmp_path / "moved").rename(copy)
    rank_pool(1).run(call_train, run)
    torch.testing.assert_close(load_last_state(run), expected, rtol=0, atol=0)


def test_different_optimizer_starts_without_state(rank_pool, source, tmp_path):
    config = write_config(tmp_path, optimizer={"type": "SGD", "params": {"momentum": 0.9}})
    printed = rank_pool(1).run(call_train, tmp_path / "run", init_from=str(source), deepspeed_config=config, **ONE_STEP)
    assert "the source's was adamw, and this run's is sgd" in printed
    assert {name.partition("|")[2] for name in load_last_state(tmp_path / "run")} == {"weight", "momentum_buffer", ""}


def test_init_from_inherits_muon_and_its_state(rank_pool, tmp_path):
    rank_pool(1).run(run_train, tmp_path / "source", optimizer="muon", steps=3, keep_every=2, **CONSTANT_LR)
    settings = {"continue_data": True, "deepspeed_config": "zero3", "eval_data": (), "steps": 1} | CONSTANT_LR
    rank_pool(1).run(
        call_train, tmp_path / "run", init_from=str(tmp_path / "source/checkpoints/step-000000002"), **settings
    )
    assert_close_state(tmp_path / "run", tmp_path / "source")


@pytest.mark.parametrize("stored", ["release-0.2.0/run", "version-1/model"])
def test_init_from_opens_previous_releases(rank_pool, tmp_path, stored):
    source = Path(__file__).parents[1] / "stored" / stored
    rank_pool(1).run(call_train, tmp_path, init_from=str(source), lr=0, **ONE_STEP)
    masters = load_last_state(tmp_path)
    for name, parameter in open_model(source).model.named_parameters():
        assert torch.equal(masters[f"{name}|weight"], parameter.flatten())


def patch_weights(change):
    def apply_patch(directory):
        weights = load_file(file := min(directory.glob("*.safetensors")))
        change(weights, min(weights))
        save_file(weights, file)

    return apply_patch


def patch_config(**fields):
    def apply_patch(directory):
        (directory / "config.json").write_text(json.dumps(json.loads((directory / "config.json").read_text()) | fields))

    return apply_patch


def remove_files(pattern):
    return lambda directory: [path.unlink() for path in directory.glob(pattern)]


@pytest.mark.parametrize(
    ("corrupt", "settings", "cause"),
    [
        (None, {"model": "full-tiny"}, "another shape: hidden_size is 32 there, and 128 here"),
        (None, {"set": ("num_attention_heads=8", "num_key_value_heads=4")}, "num_attention_heads is 4 there"),
        (None, {"set": ("projection=cola",)}, "converts only full to crnet"),
        (None, {"continue_data": True}, "needs a run or a checkpoint"),
        (
            lambda directory: train_tokenizer(["ab ab"], 258).save_pretrained(directory),
            {"tokenizer": "bytes"},
            "other token",
        ),
        (lambda directory: train_tokenizer(["abcdefghij"], 299).save_pretrained(directory), {}, "a vocabulary of 260"),
        (remove_files("tokenizer*"), {}, "has no tokenizer"),
        (remove_files("model*"), {}, "give it as --model"),
        (remove_files("model-00001*"), {}, "is missing"),
        (remove_files("config.json"), {}, "is not a run"),
        (shutil.rmtree, {}, "does not exist"),
        (lambda directory: min(directory.glob("*.safetensors")).write_bytes(b"cut"), {}, "it is corrupt"),
        (patch_config(intermediate_size=64), {}, "but its config gives"),
        (patch_config(model_type="gpt2"), {}, "model_type is 'gpt2'"),
        (patch_config(tie_word_embeddings=True), {}, "their weights differ"),
        (patch_weights(lambda weights, name: weights.pop(name)), {}, "lacks the weight"),
        (patch_weights(lambda weights, name: weights.update({name: weights[name].char()})), {}, "quantized"),
        (patch_weights(lambda weights, _: weights.update(bias=torch.ones(1))), {}, "does not define"),
    ],
)
def test_invalid_source_is_rejected_before_writing(rank_pool, tmp_path, corrupt, settings, cause):
    save_hf_model(model := tmp_path / "model")
    if corrupt:
        corrupt(model)
    error = rank_pool(1).run(call_train, tmp_path / "run", init_from=str(model), **ONE_STEP, **settings)
    assert isinstance(error, UserError)
    assert cause in str(error)
    assert not (tmp_path / "run").exists()


def test_incompatible_source_run_exits_2(rank_pool, source, tmp_path):
    argv = ["train", "--init-from", str(source), "--output", str(tmp_path / "run")]
    for flags in ("--set rank=4", "--set projection=full", "--continue-data --seed 1", f"--output {source}"):
        assert rank_pool(1).run(run_main_in_rank, argv + flags.split()) == 2
    assert not (tmp_path / "run").exists()


def test_model_flag_warns_about_unused_weights(rank_pool, tmp_path):
    save_hf_model(tmp_path / "model")
    for name in ("model", "model/config.json"):
        printed = rank_pool(1).run(call_train, tmp_path / "run", model=str(tmp_path / name), dry_run=True)
        assert f"random weights. To start from its weights, give --init-from {tmp_path / 'model'}." in printed


def test_pretrained_default_lr_is_one_tenth():
    jobs = ({"optimizer": "adamw"}, {"init_from": "model"})
    fresh, pretrained = (resolve_user_config(**job).config.get("optimizer.params.lr") for job in jobs)
    assert pretrained == pytest.approx(fresh / 10)


def test_plan_inherits_source_settings(source, capfd):
    assert main(["plan", "--init-from", str(source), "--json"]) == 0
    planned = json.loads(capfd.readouterr().out)["ds_config"]
    assert (planned["lowrank"]["seq_len"], planned["lowrank"]["init_from"]) == (16, str(source))
