"""Resolution of user-written ds_configs: valid, unusual and invalid."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from ds_lowrank.config.merge import create_model_config, merge_config
from ds_lowrank.config.resolve import resolve_config
from ds_lowrank.errors import UserError
from ds_lowrank.settings import JobConfig
from tests.support import make_tiny_config
from tests.training.support import load_metrics, run_train, write_config

ZERO = "zero_optimization"
ALL_AUTO = {
    "fp16": {"enabled": "auto", "initial_scale_power": 16},
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto"),
    },
    ZERO: {
        "stage": 3,
        "offload_param": {"device": "none"},
        "stage3_gather_fp16_weights_on_model_save": True,
        **dict.fromkeys(("reduce_bucket_size", "stage3_prefetch_bucket_size", "param_persistence_threshold"), "auto"),
        **dict.fromkeys(("sub_group_size", "stage3_max_live_parameters"), "auto"),
    },
    **dict.fromkeys(
        ("train_batch_size", "gradient_accumulation_steps", "gradient_clipping", "steps_per_print"), "auto"
    ),
    "micro_batch_size_per_gpu": "auto",
}


def resolve_user_config(user_config=None, world_size=1, device="cpu", resumed_batch=None, **flags):
    merged = replace(merge_config(JobConfig.from_values(**flags), user_config), resumed_batch=resumed_batch)
    return resolve_config(merged, make_tiny_config(), world_size, device)


def test_auto_values_resolve_as_in_hf_trainer():
    config = resolve_user_config(ALL_AUTO, device="cuda", lr=0.002, steps=50, warmup_steps=7, micro_batch=3).config
    assert "auto" not in dict(config.list_leaves()).values()
    sizes = ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold")
    assert [config.get(f"{ZERO}.{name}") for name in sizes] == [4096, 3686, 640]
    assert list(config.get("scheduler.params").values()) == [0, 0.002, 7, 50]
    assert (config.get("bf16.enabled"), config.get("fp16.enabled"), config.get("train_batch_size")) == (True, False, 3)
    origins = {key: entry["origin"] for key, entry in config.with_origins().items()}
    assert (origins["optimizer.params.lr"], origins[f"{ZERO}.stage"]) == ("--lr", "ds_config")
    assert origins[f"{ZERO}.reduce_bucket_size"].startswith("auto")
    assert any("Did you mean 'train_micro_batch_size_per_gpu'" in note for note in config.notes)


@pytest.mark.parametrize(
    ("user_config", "cause"),
    [
        ({"gradient_cliping": 0.5}, "Did you mean 'gradient_clipping'"),
        ({"zero_optimisation": {"stage": 2}}, "Did you mean 'zero_optimization'"),
        ({"Train_Batch_Size": 4}, "Did you mean 'train_batch_size'"),
        ({ZERO: {"stage": 2, "overlap_com": True}}, "Did you mean 'overlap_comm'"),
        ({ZERO: {"stage": 2, "offload_optimizer": {"device": "cpu", "pin_memry": True}}}, "Did you mean 'pin_memory'"),
        ({ZERO: {"stage": 2, "offload_optimizer": {"devise": "cpu"}}}, "Did you mean 'device'"),
        ({"bf16": {"enable": True}}, "Did you mean 'enabled'"),
        ({"torch_autocast": {"enabeld": True}}, "Did you mean 'enabled'"),
        ({"data_types": {"grad_acum_dtype": "fp32"}}, "Did you mean 'grad_accum_dtype'"),
        ({"optimizer": {"type": "AdamW", "parms": {"lr": 1}}}, "Did you mean 'params'"),
        ({"optimizer": {"type": "AdamW", "params": {"weight_decy": 1}}}, "weight_decy"),
        ({"optimizer": {"type": "Lamb"}}, "'Lamb' is not supported"),
        ({"scheduler": {"type": "WarmupCosinLR"}}, "Did you mean 'WarmupCosineLR'"),
        ({"scheduler": {"type": "WarmupCosineLR", "params": {}}}, "total_num_steps"),
        ({"scheduler": {"params": {"warmup_num_steps": 5}}}, "scheduler.type"),
        ({"lowrank": {"recompte": "none"}}, "Did you mean 'recompute'"),
        ({ZERO: {"stage": 4}}, "stage must be"),
        ({ZERO: 2}, "must be a block"),
        ({ZERO: {"stage": 3, "zero_quantized_weights": True}}, "zero_quantized_weights has not been tested"),
        ({ZERO: {"stage": 3, "offload_param": {"device": "nvme"}}}, "offload_param.device"),
        ({ZERO: {"stage": 2, "reduce_bucket_size": "BUCKET"}}, "reduce_bucket_size"),
        ({"train_batch_size": "GLOBAL_BATCH"}, "train_batch_size must be an integer"),
        ({"train_batch_size": 10, "train_micro_batch_size_per_gpu": 4}, "global batch of 10 is impossible"),
        ({"gradient_clipping": -1}, "gradient_clipping"),
        ({"bf16": {"enabled": True}, "fp16": {"enabled": True}}, "cannot be simultaneously"),
        ({"torch_autocast": {"enabled": True, "dtype": "float16"}}, "bfloat16 only"),
        ({"amp": {"enabled": True}}, "AMP"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_config_error_names_key(user_config, cause):
    with pytest.raises(UserError, match=cause):
        resolve_user_config(user_config)


def test_ignored_keys_produce_warnings():
    zero = {"stage": 2, "offload_param": {"device": "cpu"}, "stage3_max_live_parameters": 5}
    user_config = {
        "activation_checkpointing": {"partition_activations": True},
        "compile": {"backend": "x"},
        "notes": "a",
    }
    config = resolve_user_config(user_config | {ZERO: zero}).config
    assert len(config.notes) == 5
    assert all("has no effect" in note for note in config.notes)


def test_string_values_are_coerced():
    user_config = {
        "bf16": {"enabled": "false"},
        ZERO: {"stage": "2", "reduce_bucket_size": "2e5", "overlap_comm": "False"},
    }
    actual = resolve_user_config(user_config | {"csv_monitor": {"enabled": "false", "job_name": "007"}}).zero_config
    assert (actual.precision, actual.stage, actual.bucket_size, actual.overlap) == ("fp32", 2, 200_000, False)


@pytest.mark.parametrize(
    ("user_config", "flags", "expected"),
    [
        ({}, {}, (8, 1)),
        ({"train_batch_size": 60}, {}, (6, 5)),
        ({"train_batch_size": 64, "gradient_accumulation_steps": 2}, {}, (16, 2)),
        ({"train_batch_size": 64, "gradient_accumulation_steps": 2}, {"micro_batch": 4}, (4, 8)),
        ({"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 3}, {"global_batch": 8}, (2, 2)),
        ({"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 1}, {"resumed_batch": 32}, (4, 4)),
        ({"train_micro_batch_size_per_gpu": 4}, {"resumed_batch": 4}, (2, 1)),
    ],
)
def test_batch_sizes_resolve_on_two_ranks(user_config, flags, expected):
    resolved = resolve_user_config(user_config, world_size=2, **flags)
    assert (resolved.micro_batch, resolved.accumulation) == expected


def test_flags_override_lowrank_block():
    resolved = resolve_user_config({"lowrank": {"recompute": "none", "seq-len": 64}}, recompute="checkpoint")
    assert (resolved.recompute.mode, resolved.job.seq_len) == ("checkpoint", 64)


def test_config_files_accept_comments_bom_and_crlf(tmp_path):
    expected = {ZERO: {"stage": 1}, "train_batch_size": 4}
    text = '// mine\n{\n "zero_optimization": {"stage": 1,}, # why\n\n "train_batch_size": 4,\n}\n'
    (path := tmp_path / "Réglages.JSON").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert resolve_user_config(deepspeed_config=str(path)).config.values == resolve_user_config(expected).config.values
    (path := tmp_path / "modèle.JSON").write_text('{"preset": "cola-60m",\n"rank": 32,}', "utf-8-sig", newline="\r\n")
    assert create_model_config(JobConfig(model=str(path))).get_layer_ranks() == [32] * 8


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "one JSON object"),
        (b"[1]", "one JSON object"),
        (b'{"a": 1, "a": 2}', "appears twice"),
        (b'{"zero_optimization": {"stage": 2', "Cannot read"),
        ('{"a": 1}'.encode("utf-16"), "UTF-8"),
        (b'{"a":' * 50_000, "nested too deeply"),
        (b'{"a":' * 40 + b"1" + b"}" * 40, "nested more than"),
        (b" " * 2_000_000, "1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_file_error_names_cause(tmp_path, content, cause):
    (tmp_path / "ds.json").write_bytes(content)
    with pytest.raises(UserError, match=cause):
        resolve_user_config(deepspeed_config=str(tmp_path / "ds.json"))


UNUSUAL_CONFIGS = {
    "all-auto": ALL_AUTO,
    "fp16-at-stage-0": {
        "optimizer": {"type": "Adam", "params": {"lr": 0.001, "betas": [0.8, 0.999]}},
        "fp16": {"enabled": True, "initial_scale_power": 24, "hysteresis": 1},
        ZERO: {"stage": 0, "cpu_offload": False, "reduce_bucket_size": 5e7},
    },
    "lean-with-autocast": {
        "bf16": {"enabled": True, "bf16_master_weights_and_grads": True, "bf16_optimizer_states": True},
        "torch_autocast": {"enabled": True, "dtype": "torch.bfloat16"},
        ZERO: {"stage": 3, "sub_group_size": 0, "max_live_parameters": 0},
    },
}
BUNDLED_NAMES = sorted(path.stem for path in Path(__file__).parents[2].glob("ds_configs/*.json"))


# tests/planning traces the memory use of the bundled configs.
@pytest.mark.parametrize(
    "name", [*(pytest.param(name, marks=pytest.mark.untraced) for name in BUNDLED_NAMES), *UNUSUAL_CONFIGS]
)
def test_bundled_and_unusual_configs_reduce_loss(rank_pool, tmp_path, name):
    config = write_config(tmp_path, **UNUSUAL_CONFIGS[name]) if name in UNUSUAL_CONFIGS else name
    output = rank_pool(2).run(run_train, tmp_path / "run", deepspeed_config=config, steps=16, max_skipped=2)
    assert "Finished" in str(output)
    records = load_metrics(tmp_path / "run")
    assert records[-1]["loss"] < records[0]["loss"]


def test_train_writes_monitor_metrics_and_effective_config(rank_pool, tmp_path):
    path = write_config(tmp_path, csv_monitor={"enabled": True, "output_path": str(tmp_path)})
    rank_pool(1).run(run_train, tmp_path / "run", deepspeed_config=path, lr=0.002)
    (losses,) = tmp_path.rglob("lowrank_loss.csv")
    logged = [float(line.split(",")[1]) for line in losses.read_text().splitlines()[1:]]
    assert logged == [record["loss"] for record in load_metrics(tmp_path / "run")]
    for name in ("lowrank_loss", "lowrank_checkpoint_peak_bytes", "Train_Steps_train_loss", "Train_Steps_lr"):
        (events,) = tmp_path.rglob(f"{name}.csv")
        assert [int(line.split(",")[0]) for line in events.read_text().splitlines()[1:]] == [1, 2, 3, 4, 5, 6]
    assert not list(tmp_path.rglob("*Samples*"))
    stored = json.loads((tmp_path / "run" / "run.json").read_text())["ds_config"]
    assert stored["optimizer.params.lr"] == {"value": 0.002, "origin": "--lr"}
