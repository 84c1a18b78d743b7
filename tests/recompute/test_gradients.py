"""For any β, the gradients in mode `lowrank` are as accurate as those of plain autograd."""

import copy
import random
import statistics
from contextlib import closing
from dataclasses import replace

import pytest
import torch

from ds_lowrank import set_recompute
from ds_lowrank.data import DataSpec, open_corpus
from ds_lowrank.recompute.guard import ReplaySchedule
from ds_lowrank.recompute.lowrank import LowRankPass
from tests.support import (
    SCALINGS,
    assert_gradient_accuracy,
    compute_errors,
    compute_gradients,
    make_tiny_model,
    make_token_ids,
)

BETAS = [1.0, 0.5, (0.2, 1.0), 0.05, 0.0, -0.5, (-1.2, 1.2)]
IDS = make_token_ids(16, 64)

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
each_family = pytest.mark.parametrize("family", ["llama", "olmo", "qwen3"])


def check_accuracy(model, dtype, run=IDS, **settings):
    assert_gradient_accuracy(copy.deepcopy(model).to(dtype), run, **settings)


@each_dtype
@each_family
@pytest.mark.parametrize("betas", BETAS, ids=str)
def test_gradients_are_accurate_for_any_beta(betas, family, dtype, fast_bf16_matmul):
    check_accuracy(make_tiny_model(betas, family=family, num_hidden_layers=12), dtype)


@each_dtype
@pytest.mark.parametrize(
    ("projection", "betas", "family"),
    [("crnet", 1.0, "llama"), ("crnet", (0.2, 1.0), "olmo"), ("cola", None, "llama")],
    ids=str,
)
def test_gradients_are_accurate_at_64_layers(projection, betas, family, dtype, fast_bf16_matmul):
    check_accuracy(make_tiny_model(betas, projection=projection, family=family, num_hidden_layers=64), dtype)


@pytest.mark.parametrize("beta", [1.0, 1.05])
def test_bf16_stream_gradients_are_accurate_at_max_depth(beta):
    check_accuracy(make_tiny_model(beta, num_hidden_layers=24), torch.bfloat16)


@each_dtype
def test_gradients_are_accurate_with_saturated_attention(dtype):
    check_accuracy(make_tiny_model(1.3, num_hidden_layers=24), dtype)


def make_outlier_model(family):
    """One token id, and a feature that only it has, make three upper layers' outputs thousands of times larger."""
    model = make_tiny_model((0.7, 1.0), family=family, num_hidden_layers=12)
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 0
        model.model.embed_tokens.weight[IDS[5, 17], 0] = 30
        for layer in model.model.layers:
            for writer in (layer.self_attn.o_proj, layer.mlp.down_proj):
                (writer.b if writer.rank else writer.weight)[0] = 0
        for layer in model.model.layers[7:10]:
            layer.mlp.up_proj.a[:, 0] *= 3000
    return model


@each_dtype
@each_family
def test_gradients_are_accurate_with_massive_activations(family, dtype):
    check_accuracy(make_outlier_model(family), dtype)


def read_demo_batches(batch_sizes):
    with closing(open_corpus(DataSpec(("demo",))).training_rows(48, seed=0)) as reader:
        return [torch.from_numpy(reader.take(batch_size)) for batch_size in batch_sizes]


def run_training_step(model, optimizer, ids):
    loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


@pytest.fixture(scope="module", params=["llama", "olmo", "qwen3"])
def trained(request):
    """A model trained at a learning rate so high that attention saturates, which multiplies any error in q and k.

    Without the warm-up all tokens get one hidden state. They then round alike, and any mode's error is a single draw.
    """
    model = make_tiny_model(0.5, family=request.param, num_hidden_layers=12, vocab_size=320)
    set_recompute(model, "none")
    named = model.named_parameters()
    groups = [{"params": p, "lr": 0.0075 if name.endswith((".a", ".b")) else 0.03} for name, p in named]
    optimizer = torch.optim.AdamW(groups, fused=True)
    warmup = torch.optim.lr_scheduler.LinearLR(optimizer, 0.05, total_iters=20)
    *batches, held_out_ids = read_demo_batches([4] * 120 + [22])
    losses = []
    for ids in batches:
        losses.append(run_training_step(model, optimizer, ids))
        warmup.step()
    assert sum(losses[-20:]) / 20 < 3.6  # one batch is too noisy: the demo's text differs between Pythons
    return model, held_out_ids


@each_dtype
def test_gradients_are_accurate_with_trained_weights(trained, dtype):
    check_accuracy(trained[0], dtype, trained[1])


def test_collapsed_model_error_is_within_twice_that_of_autograd():
    """The documented exception. Rounding varies with the loss scale, so the bounds use the largest error of three."""
    model = make_tiny_model(0.5, num_hidden_layers=12, vocab_size=320)
    set_recompute(model, "none")
    optimizer = torch.optim.AdamW(model.parameters(), 0.03, fused=True)
    *batches, ids = read_demo_batches([4] * 16)
    for batch in batches:
        run_training_step(model, optimizer, batch)
    hidden = model.model(ids).last_hidden_state.flatten(0, 1)
    assert (hidden - hidden.mean(0)).norm() < 0.2 * hidden.norm()
    expected = compute_gradients(copy.deepcopy(model.bfloat16()).double(), "none", ids, compile=False)[1]

    def compute_scaled_errors(mode, scale):
        scaled = compute_gradients(
            model, mode, lambda model: scale * model(input_ids=ids, labels=ids).loss, compile=False
        )[1]
        return compute_errors({name: gradient.double() / scale for name, gradient in scaled.items()}, expected).values()

    plain, actual = ([compute_scaled_errors(mode, scale) for scale in (1, 1.3, 1.7)] for mode in ("none", "lowrank"))
    for statistic in (statistics.median, max):
        assert max(map(statistic, actual)) <= 2 * max(map(statistic, plain))


@pytest.mark.parametrize("seed", range(30))
def test_gradients_are_accurate_for_random_shapes_and_settings(seed):
    rng = random.Random(seed)
    layers, projection = rng.randint(1, 14), rng.choice(["crnet", "crnet", "cola"])
    model = make_tiny_model(
        rng.choice(BETAS),
        seed,
        projection=projection,
        family=rng.choice(["llama", "olmo", "qwen3"]),
        num_hidden_layers=layers,
        rank=[rng.randint(2, 32) for _ in range(layers)],
        num_key_value_heads=rng.choice([1, 2, 4]),
        sliding_window=rng.choice([None, 7]),
        tie_word_embeddings=rng.random() < 0.5,
        full_first_layer=rng.random() < 0.7,
    )
    ids = make_token_ids(rng.randint(2, 6), rng.randint(9, 40), seed)
    mask = torch.ones_like(ids)
    mask[0, : rng.randint(0, 5)] = mask[1, rng.randint(3, 9) :] = 0
    batch = {"input_ids": ids, "attention_mask": rng.choice([None, mask]), "labels": ids.masked_fill(mask == 0, -100)}
    settings = {
        "checkpoints": rng.randrange(min(layers, 4)),
        "tile_tokens": rng.choice([17, 64, 4096]),
        "offload": rng.random() < 0.5,
    }
    check_accuracy(model, torch.float32, lambda model: model(**batch).loss, **settings)


def test_gradients_are_accurate_with_zero_b_and_zero_embeddings():
    model = make_tiny_model(0.5, num_hidden_layers=8, b_init_scale=0.0)
    model.model.embed_tokens.weight.data[IDS[0, 0]] = 0
    check_accuracy(model, torch.float32)


@pytest.mark.parametrize(
    ("dtype", "beta", "max_passes"),
    [
        *((torch.bfloat16, beta, max_passes) for beta, max_passes in ((0.9, 0), (0.5, 0.7), (0.1, 2.0))),
        *((torch.float32, beta, max_passes) for beta, max_passes in ((0.9, 0), (0.5, 0.7), (0.1, 2.5))),
    ],
    ids=str,
)
def test_replayed_layer_count_is_bounded(dtype, beta, max_passes, fast_bf16_matmul):
    """`max_passes` counts passes over all layers of all streams. Always replaying from layer 0 would take eleven."""
    model, results = make_tiny_model(beta, num_hidden_layers=24, b_init_scale=1.0).to(dtype), []
    model.model.recompute = replace(model.model.recompute, observer=results.append)
    model(input_ids=IDS, labels=IDS).loss.backward()
    assert results[0].replayed_layers / (7 * 24) <= max_passes


def test_published_scheme_is_accurate_only_near_beta_one():
    def run_published(model):
        model.model.recompute = replace(model.model.recompute, mode="published")
        return model(input_ids=IDS, labels=IDS).loss

    def compute_max_error(betas):
        model = make_tiny_model(betas, num_hidden_layers=17)
        return max(
            compute_errors(
                compute_gradients(model, "none", run_published)[1], compute_gradients(model, "none", IDS)[1]
            ).values()
        )

    assert compute_max_error(1.0) < 1e-4 < 1e-2 < compute_max_error(0.1)


@pytest.mark.parametrize("model", [make_tiny_model(0.1, num_hidden_layers=12), make_outlier_model("llama")])
def test_reconstruction_check_invalidates_gradients_without_guard(model, monkeypatch):
    monkeypatch.setattr(LowRankPass, "plan_replays", lambda self: ReplaySchedule())
    ids = IDS[5:6, 17:]  # the first token is always sampled
    with pytest.raises(RuntimeError, match="gradients are invalid"):
        compute_gradients(model, "lowrank", ids)

    def run_with_observer(model):
        model.model.recompute = replace(model.model.recompute, observer=lambda result: None)
        model.model.embed_tokens.requires_grad_(False)
        return model(input_ids=ids, labels=ids).loss

    assert any(
        gradient.isnan().any() for gradient in compute_gradients(model, "lowrank", run_with_observer)[1].values()
    )


@each_dtype
@pytest.mark.parametrize(
    "fields",
    [
        {"family": "qwen3", "head_dim": 48, "num_key_value_heads": 1, "rope_scaling": SCALINGS["yarn"]},
        {"family": "llama", "head_dim": 8, "rope_scaling": SCALINGS["llama3"], "projection": "cola"},
        {"model_type": "olmo3", "sliding_window": 100, "rope_scaling": SCALINGS["yarn"]},
    ],
    ids=["qwen3", "llama3", "olmo3"],
)
def test_gradients_are_accurate_with_scaled_rope_windows_and_masked_documents(fields, dtype):
    ids, documents = make_token_ids(2, 576), [[30, 6, 540], [200, 376]]
    model = make_tiny_model((0.2, 1.0), num_attention_heads=2, **fields)
    check_accuracy(model, dtype, lambda model: model(ids, labels=ids, document_lengths=documents).loss, tile_tokens=576)
