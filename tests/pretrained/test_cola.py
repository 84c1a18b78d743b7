"""A checkpoint in the CoLA authors' layout, against transformers' Llama with their projections substituted."""

import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from ds_lowrank import load_cola
from ds_lowrank.cli import main
from ds_lowrank.errors import UserError
from tests.support import make_token_ids

SHAPE = {
    "vocab_size": 300,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
RANK = 8


class Factors(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.cola_a = nn.Parameter(torch.randn(linear.in_features, RANK) / 4)
        self.cola_b = nn.Parameter(torch.randn(RANK, linear.out_features) / 4)

    def forward(self, inputs):
        return F.silu(inputs @ self.cola_a) @ self.cola_b


def save_cola_checkpoint(directory, pickled=False, **fields):
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**SHAPE, rope_theta=500.0))
    for layer in model.model.layers:
        for block in (layer.self_attn, layer.mlp):
            for name, linear in [*block.named_children()]:
                if name.endswith("_proj"):
                    setattr(block, name, Factors(linear))
        if fields.get("only_lr_act", True):
            layer.mlp.act_fn = nn.Identity()
    cola_fields = {"model_type": "cola", "rank": RANK, "rope_theta": 500.0, "rope_scaling": None, "pad_token_id": -1}
    (directory / "config.json").write_text(json.dumps(SHAPE | cola_fields | fields))
    if pickled:
        torch.save(model.state_dict(), directory / "pytorch_model.bin")
    else:
        save_file(model.state_dict(), directory / "model.safetensors")
    return model


@pytest.mark.parametrize("pickled", [False, True])
@pytest.mark.parametrize("fields", [{}, {"only_lr_act": True}, {"only_lr_act": False}], ids=str)
def test_load_cola_matches_reference_logits(tmp_path, fields, pickled):
    expected = save_cola_checkpoint(tmp_path, pickled, **fields)(make_token_ids()).logits
    torch.testing.assert_close(load_cola(tmp_path)(make_token_ids()).logits, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("layers", [1, 3])
def test_load_cola_reads_cola_m_layout(tmp_path, layers, monkeypatch):
    monkeypatch.setitem(SHAPE, "num_hidden_layers", layers)
    model = save_cola_checkpoint(tmp_path, model_type="cola_m")
    weights = {name: tensor for name, tensor in model.state_dict().items() if "cola_" not in name}
    modules = dict.fromkeys("qkv", ("pre_attn", "self_attn")) | dict.fromkeys(("gate", "up"), ("pre_mlp", "self_mlp"))
    modules |= {"o": ("self_attn", "post_attn"), "down": ("self_mlp", "post_mlp")}
    for n, layer in enumerate(model.model.layers):
        for site, (first, second) in modules.items():
            factors = getattr(layer.self_attn if len(site) == 1 else layer.mlp, f"{site}_proj")
            second = f"{n + 1}.last_layer_post_mlp" if site == "down" and n + 1 < layers else f"{n}.{second}"
            weights[f"model.layers.{n}.{first}.pre_{site}_proj.cola_a"] = factors.cola_a.data
            weights[f"model.layers.{second}.post_{site}_proj.cola_b"] = factors.cola_b.data
    save_file(weights, tmp_path / "model.safetensors")
    torch.testing.assert_close(
        load_cola(tmp_path)(make_token_ids()).logits, model(make_token_ids()).logits, atol=1e-5, rtol=1e-5
    )


def test_cola_checkpoint_evaluates_and_exports(tmp_path):
    expected = save_cola_checkpoint(tmp_path)(make_token_ids()).logits
    assert main(["eval", str(tmp_path), "--data", "demo", "--tokenizer", "bytes", "--eval-tokens", "99"]) == 0
    assert main(["export", str(tmp_path), "--tokenizer", "bytes", "--output", str(tmp_path / "export")]) == 0
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    torch.testing.assert_close(exported(make_token_ids()).logits, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"rank": 4}, "do not match"),
        ({"num_hidden_layers": 3}, "Missing"),
        ({"lr_act_type": "gelu"}, "only SiLU"),
        ({"only_lr_act": "false"}, "true or false"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "RoPE type"),
    ],
)
def test_load_cola_rejects_unsupported_config(tmp_path, fields, cause):
    save_cola_checkpoint(tmp_path, **fields)
    with pytest.raises(UserError, match=cause):
        load_cola(tmp_path)


def test_load_cola_does_not_execute_pickle(tmp_path):
    class FileCreator:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    save_cola_checkpoint(tmp_path, pickled=True)
    torch.save({"weight": FileCreator()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="more than tensors"):
        load_cola(tmp_path)
    assert not (tmp_path / "touched").exists()
