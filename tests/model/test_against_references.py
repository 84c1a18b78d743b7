"""The model against transformers' models, and against an fp64 implementation of its formulas."""

import re
from copy import deepcopy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers

from ds_lowrank import LowRankConfig, LowRankForCausalLM
from ds_lowrank.model.hf_configs import to_hf_config
from ds_lowrank.model.presets import PRESETS
from tests.support import SCALINGS, TINY, assert_within, compute_gradients, make_tiny_model, make_token_ids

GQA = {"num_key_value_heads": 2, "tie_word_embeddings": True}


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(
    ("name", "fields"),
    [
        *((name, extra) for name in ("Llama", "Olmo2", "Qwen3") for extra in ({}, GQA | {"head_dim": 24})),
        *(("Olmo3", {"sliding_window": 8} | extra) for extra in ({}, GQA, {"rope_scaling": SCALINGS["yarn"]})),
        *(("Llama", {"rope_scaling": scaling, "rope_theta": 300.0}) for scaling in SCALINGS.values()),
        ("Qwen3", {"rope_scaling": SCALINGS["yarn"], "head_dim": 8}),
    ],
    ids=str,
)
def test_full_rank_equals_transformers(name, fields, padded):
    shape = {key: value for key, value in TINY.items() if key != "rank"} | {"max_position_embeddings": 32}
    fields = {"num_key_value_heads": 4, "pad_token_id": None, "eos_token_id": None, **shape, **fields}
    hf_model = getattr(transformers, f"{name}ForCausalLM")(getattr(transformers, f"{name}Config")(**deepcopy(fields)))
    model = make_tiny_model(projection="full", model_type=name.lower(), initializer_range=0.05, **fields)
    hf_model.load_state_dict(model.state_dict())
    assert to_hf_config(model.config).rope_parameters == hf_model.config.rope_parameters

    ids = make_token_ids()
    mask = torch.ones_like(ids)
    if padded:
        mask[0, :5] = mask[1, -7:] = 0
    # The first real token after left padding is predicted from a padding token, whose output is undefined.
    labels = ids.masked_fill((mask == 0) | (mask.roll(1, 1) == 0), -100)
    batch = {"input_ids": ids, "attention_mask": mask if padded else None}
    expected = hf_model(**batch, labels=labels)
    expected.loss.backward()
    torch.testing.assert_close(model(**batch).logits[mask == 1], expected.logits[mask == 1], atol=1e-5, rtol=1e-5)
    for mode in ("none", "checkpoint"):
        loss, actual = compute_gradients(model, mode, lambda model: model(**batch, labels=labels).loss)
        torch.testing.assert_close(loss, expected.loss, atol=1e-5, rtol=0)
        assert_within(actual, {name: p.grad for name, p in hf_model.named_parameters()}, 1e-5)


def compute_reference_loss(config, weights, ids):
    is_olmo, head_dim, seq_len = config.family == "olmo", config.head_dim, ids.shape[1]
    previous = {}

    def apply_norm(x, name):
        return x / (x.square().mean(-1, keepdim=True) + config.rms_norm_eps).sqrt() * weights[f"{name}.weight"]

    def apply_projection(x, layer, name):
        key = f"model.layers.{layer}.{name}_proj"
        if config.projection == "cola":
            return F.silu(x @ weights[f"{key}.a"].T) @ weights[f"{key}.b"].T
        if layer > 0:
            beta = weights[f"{key}.beta"]
            factor = beta + (-1e-6 if beta < 0 else 1e-6)
            previous[name] = factor * previous[name] + x @ weights[f"{key}.a"].T @ weights[f"{key}.b"].T
        elif config.full_first_layer:
            previous[name] = x @ weights[f"{key}.weight"].T
        else:
            previous[name] = x @ weights[f"{key}.a"].T @ weights[f"{key}.b"].T
        return previous[name]

    def apply_rope(heads):
        base = 500_000.0 if is_olmo else 10_000.0
        frequencies = base ** (-torch.arange(0, head_dim, 2).double() / head_dim)
        angles = torch.outer(torch.arange(seq_len).double(), frequencies)
        rotated = torch.complex(*heads.chunk(2, -1)) * torch.exp(1j * angles)
        return torch.cat((rotated.real, rotated.imag), -1)

    x = weights["model.embed_tokens.weight"][ids]
    for layer in range(config.num_hidden_layers):
        prefix = f"model.layers.{layer}"
        inner = x if is_olmo else apply_norm(x, f"{prefix}.input_layernorm")
        q, k, v = (apply_projection(inner, layer, f"self_attn.{name}") for name in "qkv")
        if is_olmo:
            q, k = apply_norm(q, f"{prefix}.self_attn.q_norm"), apply_norm(k, f"{prefix}.self_attn.k_norm")
        q, k, v = (y.unflatten(-1, (-1, head_dim)).transpose(1, 2) for y in (q, k, v))
        scores = apply_rope(q) @ apply_rope(k).mT / head_dim**0.5 + torch.full((seq_len, seq_len), -torch.inf).triu(1)
        o = apply_projection((scores.softmax(-1) @ v).transpose(1, 2).flatten(2), layer, "self_attn.o")
        x = x + (apply_norm(o, f"{prefix}.post_attention_layernorm") if is_olmo else o)
        inner = x if is_olmo else apply_norm(x, f"{prefix}.post_attention_layernorm")
        gate, up = apply_projection(inner, layer, "mlp.gate"), apply_projection(inner, layer, "mlp.up")
        gate = F.silu(gate) if config.projection == "crnet" or config.outer_silu else gate
        down = apply_projection(gate * up, layer, "mlp.down")
        x = x + (apply_norm(down, f"{prefix}.post_feedforward_layernorm") if is_olmo else down)
    logits = (apply_norm(x, "model.norm") @ weights["lm_head.weight"].T)[:, :-1].flatten(0, 1)
    return F.cross_entropy(logits, ids[:, 1:].flatten()) + config.z_loss * logits.logsumexp(-1).square().mean()


@pytest.mark.parametrize("family", ["llama", "olmo"])
@pytest.mark.parametrize(
    "fields",
    [
        {"projection": "cola"},
        {"projection": "cola", "outer_silu": True, "rank": [8, 16, 24, 4]},
        {"projection": "crnet", "rank": [8, 24, 16], "z_loss": 1e-2},
        {"projection": "crnet", "full_first_layer": False},
    ],
    ids=str,
)
def test_low_rank_matches_fp64_formulas(family, fields):
    model, ids = make_tiny_model((-1.0, 1.0), family=family, **fields).double(), make_token_ids()
    weights = {name: p.detach().clone().requires_grad_() for name, p in model.named_parameters()}
    expected = compute_reference_loss(model.config, weights, ids)
    expected.backward()
    for mode in ("none", "checkpoint", "lowrank"):
        loss, actual = compute_gradients(model, mode, ids)
        assert loss.item() == pytest.approx(expected.item(), abs=1e-11)
        assert_within(actual, {name: weight.grad for name, weight in weights.items()}, 1e-10)


MILLIONS = {
    "60m": (58.07, 42.77, 42.50),
    "130m": (134.11, 94.00, 92.20),
    "350m": (367.97, 185.22, 178.51),
    "1b": (1340.70, 609.72, 582.85),
    "7b": (6738.42, 2820.94, 2788.45),
    "13b": (13015.86, None, 5282.98),
    "olmo-1b": (1484.92, 797.05, None),
}


def read_manual_row(size):
    """Return the preset's six dimensions in docs/models.md, and its parameters in millions for each projection."""
    manual = (Path(__file__).parents[2] / "docs/models.md").read_text("utf-8")
    (row,) = re.findall(rf"^\| `{size}` \| (.*) \|$", manual, re.M)
    *dimensions, millions = row.split(" | ")
    return map(int, dimensions), millions.replace(",", "").split(" / ")


@pytest.mark.parametrize("preset", PRESETS)
def test_preset_has_documented_size(preset):
    config = LowRankConfig.from_preset(preset)
    with torch.device("meta"):
        millions = LowRankForCausalLM(config).num_parameters() / 1e6
    projection, size = preset.split("-", 1)
    column = ("full", "cola", "crnet").index(projection)
    (hidden, intermediate, heads, layers, *ranks), documented = read_manual_row(size)
    assert (config.hidden_size, config.intermediate_size) == (hidden, intermediate)
    assert (config.num_attention_heads, config.num_hidden_layers) == (heads, layers)
    assert projection == "full" or config.rank == ranks[column - 1]
    assert f"{millions:.{1 if 'tiny' in size else 0}f}" == documented[column]
    if expected := MILLIONS.get(size, [None] * 3)[column]:
        assert millions == pytest.approx(expected, abs=0.006)
