"""The recompute mode changes no result, and `lowrank` behaves like any other autograd node."""

import copy
import gc

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from ds_lowrank import set_recompute
from ds_lowrank.errors import UserError
from ds_lowrank.model.projections import Projection
from ds_lowrank.recompute.tape import Tape
from tests.support import assert_gradient_accuracy, assert_within, compute_gradients, make_tiny_model, make_token_ids

IDS, OTHER_IDS = make_token_ids(), make_token_ids(3, 20, seed=2)


@pytest.fixture(params=["crnet-llama", "crnet-olmo", "cola-llama", "cola-olmo"])
def model(request):
    projection, family = request.param.split("-")
    return make_tiny_model((0.02, 0.4), projection=projection, family=family, num_hidden_layers=8)


def assert_matches_autograd(model, run, checkpoint_counts=(None,)):
    expected = compute_gradients(model, "none", run)[1]
    for checkpoints in checkpoint_counts:
        assert_within(compute_gradients(model, "lowrank", run, checkpoints=checkpoints)[1], expected, 1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_mode_changes_neither_loss_nor_saved_model(model, dtype, tmp_path):
    saved_files, losses = set(), []
    for mode in ("none", "checkpoint", "lowrank"):
        set_recompute(model.to(dtype), mode)
        model.save_pretrained(tmp_path / mode)
        files = tuple(path.read_bytes() for path in sorted((tmp_path / mode).iterdir()))
        saved_files.add(files)
        losses.append(model(input_ids=IDS, labels=IDS).loss.item())
    assert len(saved_files) == 1
    assert max(losses) - min(losses) <= torch.finfo(dtype).eps * (5 if dtype == torch.float32 else 0.1)


def test_lowrank_supports_two_forwards_before_backward(model):
    assert_matches_autograd(
        model, lambda m: m(input_ids=IDS, labels=IDS).loss + 2 * m(input_ids=OTHER_IDS, labels=OTHER_IDS).loss
    )


@pytest.mark.parametrize(
    "frozen", [("norm", "beta"), ("embed",), ("embed", "layers.0.", "layers.1.", ".a"), ("layers",)]
)
def test_lowrank_supports_frozen_parameters(model, frozen):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not any(part in name for part in frozen))
    assert_matches_autograd(model, IDS)


@pytest.mark.parametrize("backward_inside", [False, True])
def test_lowrank_supports_autocast(model, backward_inside, fast_bf16_matmul):
    ids = make_token_ids(16, 64)

    def run(model):
        with torch.autocast("cpu", torch.bfloat16, enabled=model.dtype == torch.float32):
            return model(input_ids=ids, labels=ids).loss

    with torch.autocast("cpu", torch.bfloat16, enabled=backward_inside):
        assert_gradient_accuracy(model, run)


def test_hidden_states_receive_gradients_and_alias_no_stream(model):
    def run(model):
        output = model(input_ids=IDS, labels=IDS, output_hidden_states=True)
        recorded.append((output.hidden_states, [state.detach().clone() for state in output.hidden_states]))
        return output.loss + output.hidden_states[3].square().mean()

    recorded = []
    assert_matches_autograd(model, run)
    for states, original in recorded:
        assert len(states) == 9
        assert all(torch.equal(*pair) for pair in zip(states, original, strict=True))


@pytest.mark.parametrize("depth", [1, 4, 5, 7])
def test_lowrank_supports_backward_from_inner_hidden_state(model, depth):
    assert_matches_autograd(model, lambda m: m(IDS, output_hidden_states=True).hidden_states[depth].sin().sum(), (0, 3))


def test_hidden_state_gradients_match_autograd(model):
    def compute_state_gradients(mode):
        set_recompute(model, mode)
        embeddings = model.model.embed_tokens(IDS).detach().requires_grad_()
        output = model(inputs_embeds=embeddings, labels=IDS, output_hidden_states=True)
        return dict(zip("012345678", torch.autograd.grad(output.loss, output.hidden_states), strict=True))

    assert_within(compute_state_gradients("lowrank"), compute_state_gradients("none"), 1e-4)


def test_second_backward_raises(model):
    output = model(IDS, output_hidden_states=True)
    torch.autograd.grad(output.logits.sum(), output.hidden_states[4], retain_graph=True)
    for tensor in (output.logits, output.hidden_states[4]):
        with pytest.raises(RuntimeError, match="second backward"):
            tensor.sum().backward(retain_graph=True)
    loss = model(input_ids=IDS, labels=IDS).loss
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="second backward"):
        loss.backward()


def test_backward_raises_after_weights_change(model):
    loss = model(input_ids=IDS, labels=IDS).loss
    with torch.no_grad():
        model.model.layers[3].mlp.up_proj.b.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class BiasedProjection(Projection):
    def forward(self, *arguments):
        return super().forward(*arguments) + 1


def install_subclass(layer):
    layer.mlp.up_proj.__class__ = BiasedProjection


def perturb_output(_layer, _inputs, outputs):
    return outputs[0] + (torch.arange(outputs[0].shape[1]) == 5)[:, None], *outputs[1:]


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.self_attn.v_proj.register_forward_hook(lambda _module, _inputs, output: 2 * output),
        lambda layer: layer.mlp.register_forward_pre_hook(lambda _module, inputs: (2 * inputs[0], *inputs[1:])),
        lambda layer: layer.post_attention_layernorm.register_forward_hook(lambda _module, _inputs, output: -output),
        lambda layer: layer.register_forward_hook(perturb_output),
        install_subclass,
    ],
)
def test_modified_layer_is_rejected_by_lowrank_and_run_by_other_modes(change):
    model = make_tiny_model(0.5)
    original = compute_gradients(model, "none", IDS)[0]
    change(model.model.layers[2])
    with pytest.raises(RuntimeError, match=r"layers?\W[23].*'checkpoint'"):
        compute_gradients(model, "lowrank", IDS)
    (expected_loss, expected), (loss, actual) = (compute_gradients(model, mode, IDS) for mode in ("none", "checkpoint"))
    assert loss == expected_loss != original
    assert_within(actual, expected, 1e-6)


def test_lowrank_recomputes_fewer_flops_than_checkpoint(model):
    def count_flops(mode):
        set_recompute(model, mode, compile=True)
        with FlopCounterMode(display=False) as counter:
            model(input_ids=IDS, labels=IDS).loss.backward()
        return counter.get_total_flops()

    if model.config.projection == "crnet":
        model.set_betas(torch.ones(7, 7))
    assert count_flops("none") < count_flops("lowrank") < count_flops("checkpoint")


def test_tape_is_freed_without_garbage_collection(model):
    def count_tapes():
        return sum(type(value) is Tape for value in gc.get_objects(generation=0))

    gc.collect(0)
    gc.disable()
    try:
        with torch.no_grad():
            unrecorded = model(input_ids=IDS, labels=IDS).loss
        assert (count_tapes(), unrecorded.requires_grad) == (0, False)
        finished, abandoned = (model(input_ids=IDS, labels=IDS).loss for _ in range(2))
        assert count_tapes() == 2
        finished.backward()
        del abandoned
        assert count_tapes() == 0
    finally:
        gc.enable()
    copy.deepcopy(model)


@pytest.mark.parametrize(
    ("projection", "mode", "settings", "cause"),
    [
        ("full", "lowrank", {}, "cola or crnet"),
        ("crnet", "low-rank", {}, "Did you mean 'lowrank'"),
        ("crnet", "lowrank", {"carry_fp32": False}, "carry_fp32"),
        ("crnet", "lowrank", {"checkpoints": 4}, "0 to 3"),
    ],
)
def test_set_recompute_rejects_invalid_settings(projection, mode, settings, cause):
    with pytest.raises(UserError, match=cause):
        set_recompute(make_tiny_model(projection=projection), mode, **settings)
