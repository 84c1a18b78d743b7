"""A CR-Net fitted to a full-rank model."""

import json

import numpy as np
import pytest
import torch

from ds_lowrank import LowRankForCausalLM
from ds_lowrank.pretrained import conversion
from ds_lowrank.pretrained.weights import NamedTensors
from tests.support import make_tiny_config, make_tiny_model, make_token_ids
from tests.training.support import ZERO3_NO_REUSE, call_train, load_last_state, load_metrics, run_train, write_config

pytestmark = pytest.mark.untraced


@pytest.mark.parametrize("seed", range(5))
def test_fit_factors_matches_reduced_rank_regression(seed):
    """Against the textbook form: the least-squares prediction, truncated by its SVD."""
    rng = np.random.default_rng(seed)
    width, outputs, rank = (int(size) for size in rng.integers(2, 12, 3))
    inputs = rng.normal(size=(60, width)) * rng.uniform(0.1, 5, width)
    targets, weight = rng.normal(size=(60, outputs)), rng.normal(size=(outputs, width))
    a, b = conversion.fit_factors(*(torch.tensor(array).float() for array in (inputs, targets, weight)), rank)

    root = np.sqrt(conversion.PRIOR_TOKENS * (inputs**2).sum(1).mean())
    inputs, targets = np.vstack([inputs, root * np.eye(width)]), np.vstack([targets, root * weight.T])
    best = np.linalg.lstsq(inputs, targets)[0]
    basis = np.linalg.svd(inputs @ best)[2][:rank]
    np.testing.assert_allclose((b @ a).T, best @ basis.T @ basis, atol=1e-4)
    assert (a.shape, b.shape) == ((rank, width), (outputs, rank))
    torch.testing.assert_close(a.norm(dim=1), b.norm(dim=0))


@pytest.mark.parametrize(
    "fields",
    [{"family": "llama", "full_first_layer": False}, {"family": "olmo", "sliding_window": 8}, {"family": "qwen3"}],
)
def test_fit_layers_reproduces_low_rank_source(fields):
    fields = fields | {"num_key_value_heads": 2}
    source = make_tiny_model(projection="full", **fields).eval()
    for name, weight in source.named_parameters():
        if "_proj" in name:
            weight.data = torch.randn(len(weight), 16) @ torch.randn(16, weight.shape[1]) / 40
    weights, model = source.state_dict(), LowRankForCausalLM(make_tiny_config(**fields)).eval()
    for layer in conversion.fit_layers(NamedTensors(source.state_dict()), model.config, make_token_ids(8)):
        weights |= layer
    assert not model.load_state_dict(weights, strict=False).missing_keys
    unseen = make_token_ids(seed=2)
    torch.testing.assert_close(model(input_ids=unseen).logits, source(input_ids=unseen).logits, rtol=0, atol=2e-3)


def test_converted_run_starts_near_source_loss_at_any_stage(rank_pool, tmp_path):
    source, validation = tmp_path / "source", {"eval_data": "demo-validation", "eval_tokens": 512}
    rank_pool(1).run(run_train, source, model="full-tiny", steps=60, global_batch=8, lr=0.01, **validation)
    settings = {"init_from": str(source), "set": ("projection=crnet",), "steps": 1, "fit_tokens": 1024, **validation}
    sharded = write_config(tmp_path, zero_optimization={"stage": 3, **ZERO3_NO_REUSE})
    assert "Fitting A and B" in rank_pool(1).run(call_train, tmp_path / "one", lr=0, **settings)
    rank_pool(2).run(call_train, tmp_path / "two", lr=0, deepspeed_config=sharded, **settings)

    start = json.loads((tmp_path / "two/run.json").read_text())["started_from"]
    assert start["validation"]["loss"] < load_metrics(source)[-1]["validation"]["loss"] + 0.05 < 4
    one, two = (
        {k: v for k, v in load_last_state(tmp_path / run).items() if k.endswith("|weight")} for run in ("one", "two")
    )
    torch.testing.assert_close(one, two)
    assert not list((tmp_path / "two").glob(".*"))
