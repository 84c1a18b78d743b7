"""Validation of configs, and their conversion from Hugging Face configs."""

import copy
import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from ds_lowrank import LowRankConfig, LowRankForCausalLM
from ds_lowrank.config import model_source
from ds_lowrank.config.merge import create_model_config
from ds_lowrank.errors import UserError
from ds_lowrank.model.counts import count_parameters_and_flops
from ds_lowrank.settings import JobConfig
from ds_lowrank.tuning.hf_baselines import build_hf_baseline
from tests.support import SCALINGS, make_tiny_config, make_tiny_model, make_token_ids


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"rank": 0}, "rank 0"),
        ({"rank": 65}, "rank 65"),
        ({"rank": [8, 8]}, "2 values for 4 layers"),
        ({"attention_dropout": 0.1}, "dropout"),
        ({"num_key_value_heads": 3}, "must divide"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"num_hiden_layers": 3}, "num_hidden_layers"),
        ({"family": "gpt"}, "family"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "RoPE type is 'dynamic'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "factor of yarn"),
        ({"rope_parameters": {"factor": 2.0}}, "takes no 'factor'"),
        ({"rope_parameters": "yarn"}, "must be an object"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "hidden_act can only be 'silu'"),
        ({"attention_bias": True}, "attention_bias"),
        ({"head_dim": 3}, "head_dim"),
        ({"model_type": "qwen2", "max_window_layers": 2}, "'qwen2'; use a Llama"),
        ({"model_type": "llama", "ranks": 8}, "Did you mean 'rank'"),
        ({"model_type": "qwen3", "use_sliding_window": True, "max_window_layers": 2}, "layer_types"),
        ({"sliding_window": 4, "layer_types": ["full_attention"] * 4}, "layer_types"),
        ({"layer_types": 4}, "layer_types"),
        ({"embedding_init_std": 1, "tie_word_embeddings": True}, "would scale the logits"),
        ({"embedding_init_std": -1}, "must not be negative"),
        ({"format_version": 2}, "later release"),
    ],
    ids=str,
)
def test_invalid_config_error_names_cause(fields, cause):
    with pytest.raises(UserError, match=cause):
        make_tiny_config(**fields)


@pytest.mark.parametrize(("init_std", "expected"), [(None, 0.02), (1, 1)])
def test_embedding_init_std_applies_only_to_embedding(init_std, expected):
    model = make_tiny_model(family="olmo", embedding_init_std=init_std)
    actual = [weight.std().item() for weight in (model.model.embed_tokens.weight, model.lm_head.weight)]
    assert actual == pytest.approx([expected, 0.02], rel=0.05)


def test_config_error_lists_all_invalid_fields():
    with pytest.raises(UserError, match=r"(?s)4 errors.*hiden_size.*hidden_act.*mlp_bias.*rank 0"):
        make_tiny_config(hiden_size=3, hidden_act="gelu", mlp_bias=True, rank=0)


def test_arbitrary_field_value_is_valid_or_raises_user_error():
    for name in (*LowRankConfig.__annotations__, "rope_theta", "rope_scaling", "layer_types"):
        for kind in ({}, {"model_type": "olmo3"}):
            for value in (None, -1, 0, 10**400, 1.5, "x", [], [[1]], {"a": {}}, True):
                try:
                    config = make_tiny_config(**kind | {name: value})
                except UserError:
                    continue
                assert len(config.get_layer_ranks()) == config.num_hidden_layers


def test_config_keywords_apply_or_are_rejected(tmp_path):
    with pytest.raises(UserError, match="Did you mean 'rank'"):
        LowRankConfig(ranks=8)
    model, ids = make_tiny_model(0.5, rope_theta=300.0), make_token_ids()
    model.save_pretrained(tmp_path)
    scaled = AutoModelForCausalLM.from_pretrained(tmp_path, rope_parameters=SCALINGS["yarn"])
    expected = make_tiny_model(0.5, rope_theta=300.0, rope_scaling=SCALINGS["yarn"])(ids).logits
    assert torch.equal(scaled(ids).logits, expected) and not torch.allclose(expected, model(ids).logits)
    for overrides in ({"ranks": 8}, {"rope_parameters": {"rope_type": "dynamic"}}, {"attention_dropout": 0.1}):
        with pytest.raises(UserError):
            LowRankConfig.from_pretrained(tmp_path, **overrides)


SHAPE = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 32, "hidden_act": "silu"}
SHAPE |= {"eos_token_id": 2, "torch_dtype": "bfloat16", "initializer_range": 0.1}
# Small models with the keys of these families' published config.json files.
FILES = {
    "Llama 2": {"model_type": "llama", "pretraining_tp": 1, "rope_scaling": None, "_name_or_path": "somewhere"},
    "GaLore": {"model_type": "llama", "max_sequence_length": 1024, "pad_token_id": -1},
    "SmolLM2": {"model_type": "llama", "is_llama_config": True, "transformers.js_config": {}, "rope_theta": 100000},
    "Llama 3": {"model_type": "llama", "head_dim": 8, "rope_theta": 500000.0, "rope_scaling": SCALINGS["llama3"]},
    "OLMo 2": {"model_type": "olmo2", "rope_theta": 500000, "attention_bias": False},
    "OLMo 3": {
        "model_type": "olmo3",
        "sliding_window": 8,
        "layer_types": ["sliding_attention"] * 3 + ["full_attention"],
        "rope_theta": 500000,
        "rope_scaling": SCALINGS["yarn"] | {"attention_factor": 1.2, "beta_fast": 32, "beta_slow": 1},
    },
    "Qwen3": {"model_type": "qwen3", "head_dim": 16, "use_sliding_window": False, "sliding_window": 4},
}


@pytest.mark.parametrize("name", FILES)
def test_hf_config_converts_to_same_full_rank_model(name, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHAPE | FILES[name]))
    hf_model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path), dtype=torch.float32)
    hf_model.config.save_pretrained(tmp_path / "rewritten")
    configs = [LowRankConfig.from_pretrained(tmp_path), LowRankConfig(**copy.deepcopy(SHAPE | FILES[name]))]
    for path in (tmp_path / "config.json", tmp_path / "rewritten"):
        configs.append(create_model_config(JobConfig(model=str(path))))
    for config in configs:
        assert config.projection == "crnet"
        architecture, baseline_config = build_hf_baseline("transformers", config)
        for model in (LowRankForCausalLM(config.to_full_rank()), architecture(baseline_config)):
            model.load_state_dict(hf_model.state_dict())
            torch.testing.assert_close(model(make_token_ids()).logits, hf_model(make_token_ids()).logits)
        assert count_parameters_and_flops(config.to_full_rank(), 32)["parameters"] == hf_model.num_parameters()


def test_set_flag_overrides_hf_config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHAPE | FILES["Llama 3"]))
    overrides = ("hidden_size=64", "rope_parameters={rope_type: 'linear', factor: 2}")
    config = create_model_config(JobConfig(model=str(tmp_path), set=overrides))
    assert (config.head_dim, config.rope_parameters) == (16, {"rope_type": "linear", "factor": 2, "rope_theta": 5e5})
    with pytest.raises(UserError, match="no field 'is_llama_config'"):
        create_model_config(JobConfig(model=str(tmp_path), set=("is_llama_config=true",)))


def test_hub_name_resolves_to_config(tmp_path, monkeypatch):
    with pytest.raises(UserError, match="is not a local path, and the hub download failed"):
        create_model_config(JobConfig(model="owner/model-0.6B"))  # tests are offline
    (tmp_path / "config.json").write_text(json.dumps(SHAPE | FILES["Qwen3"]))
    monkeypatch.setattr(model_source, "cached_file", lambda name, file: {"owner/model-0.6B": tmp_path}[name] / file)
    assert create_model_config(JobConfig(model="owner/model-0.6B")).family == "qwen3"


def test_flops_scale_with_head_dim_and_window():
    def count_attention_flops(**fields):
        config = make_tiny_config(**fields)
        long, short = (count_parameters_and_flops(config, seq_len)["flops_per_token"] for seq_len in (1024, 1))
        return long - short

    assert count_attention_flops(head_dim=32) == 2 * count_attention_flops()
    causal_mask = torch.ones(1024, 1024).tril()
    fraction = (3 * causal_mask.triu(-255).sum() / causal_mask.sum() + 1).item() / 4
    assert count_attention_flops(sliding_window=256) == pytest.approx(fraction * count_attention_flops(), rel=0.01)


def test_saved_model_loads_with_ignored_fields(tmp_path):
    model, ids = make_tiny_model(0.5), make_token_ids()
    model.config.hidden_act, model.config.ranks = "gelu", 3
    model.save_pretrained(tmp_path)
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits, model(ids).logits)


def test_unknown_preset_error_suggests_name():
    with pytest.raises(UserError, match="Did you mean 'crnet-350m'"):
        LowRankConfig.from_preset("crnet-350")
