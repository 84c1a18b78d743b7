"""Variable-length attention and SDPA's choice of backend, on a GPU."""

import copy

import pytest
import torch

from ds_lowrank.model.local_attention import pack_documents, supports_packed_documents
from ds_lowrank.model.positions import Positions
from ds_lowrank.model.varlen_attention import check_varlen
from tests.support import SCALINGS, OperatorRecorder, compute_errors, compute_gradients, make_tiny_model, make_token_ids

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        torch.cuda.is_available() and torch.cuda.get_device_capability()[0] < 8, reason="no flash attention"
    ),
]
GPU = torch.device("cuda", 0)
FIELDS = {"hidden_size": 256, "intermediate_size": 256, "rank": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
DOCUMENTS = [[100, 1, 155], [256], [3, 250, 3]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("head_dim", [32, 64, 80, 128])
def test_varlen_attention_passes_self_check(caplog, dtype, head_dim):
    rng_state = torch.cuda.get_rng_state()
    assert check_varlen.__wrapped__(GPU, dtype, head_dim), caplog.text
    assert torch.equal(torch.cuda.get_rng_state(), rng_state)


@pytest.mark.parametrize("mode", ["none", "checkpoint", "lowrank"])
@pytest.mark.parametrize("source", ["nothing", "lists", "packed"])
def test_varlen_gradients_are_as_accurate_as_eager(source, mode):
    model, ids = (
        make_tiny_model(0.5, **FIELDS, sliding_window=20).to(GPU, torch.bfloat16),
        make_token_ids(3, 256).to(GPU),
    )
    assert supports_packed_documents(model.config, GPU, torch.bfloat16)
    packed = pack_documents([[256]] * 3 if source == "nothing" else DOCUMENTS, 3, 256).to(GPU)
    documents = {"nothing": None, "lists": DOCUMENTS, "packed": packed._replace(capacity=16)}[source]
    eager = copy.deepcopy(model)
    eager.set_attn_implementation("eager")

    def run_eager(model):
        return model(ids, labels=ids, position_ids=packed.position_ids).loss

    def run_varlen(model):
        return model(ids, labels=ids, document_lengths=documents).loss

    expected = compute_gradients(copy.deepcopy(eager).double(), "none", run_eager, compile=False)[1]
    eager_errors = compute_errors(compute_gradients(eager, "none", run_eager, compile=False)[1], expected)
    varlen_errors = compute_errors(
        compute_gradients(model, mode, run_varlen, compile=False, tile_tokens=512)[1], expected
    )
    assert max(varlen_errors.values()) <= 2 * max(eager_errors.values())


@pytest.mark.parametrize("scaling", [None, *SCALINGS])
def test_graph_replay_uses_new_documents(scaling):
    config = make_tiny_model(0.5, **FIELDS, sliding_window=20, rope_scaling=SCALINGS.get(scaling)).config
    assert supports_packed_documents(config, GPU, torch.bfloat16)
    *heads, grad_output = torch.randn(4, 3, 256, 4, 64, device=GPU, dtype=torch.bfloat16)
    packed = pack_documents([[256]] * 3, 3, 256).to(GPU)._replace(capacity=16)

    def run_attention():
        inputs = [y.detach().requires_grad_() for y in heads]
        positions = Positions.from_batch(config, grad_output.flatten(2), None, None, None, torch.bfloat16, packed)
        output = positions.mask.compute_attention(*inputs) + positions.sliding_mask.compute_attention(*inputs)
        return positions.cos, output.detach(), *torch.autograd.grad(output, inputs, grad_output)

    run_attention()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        results = run_attention()
    packed.position_ids.copy_(pack_documents(DOCUMENTS, 3, 256).position_ids)
    graph.replay()
    torch.testing.assert_close(results, run_attention(), atol=0.05, rtol=0.02)  # atomics sum the gradient of q


def test_masks_evaluation_and_generation_do_not_use_cudnn():
    model, ids = make_tiny_model(0.5, **FIELDS).to(GPU, torch.bfloat16), make_token_ids(3, 256).to(GPU)
    assert supports_packed_documents(model.config, GPU, torch.bfloat16)
    left_padded = (torch.arange(256, device=GPU) > 4).long().expand(3, -1)
    with OperatorRecorder() as recorder:
        model(ids, labels=ids, document_lengths=DOCUMENTS)
        model(ids, labels=ids, attention_mask=left_padded)
        with torch.no_grad():
            model.eval()(ids, labels=ids)
        model.generate(ids, max_new_tokens=3, min_new_tokens=3)
    assert recorder.count_calls("varlen_attn") == model.config.num_hidden_layers
    assert recorder.count_calls("scaled_dot_product") > 0
    assert recorder.count_calls("cudnn") == 0


def test_fixed_shape_training_uses_default_backend():
    model, ids = make_tiny_model(0.5, **FIELDS).to(GPU, torch.bfloat16), make_token_ids(3, 256).to(GPU)
    heads = torch.zeros(3, 4, 256, 64, device=GPU, dtype=torch.bfloat16, requires_grad=True)
    with OperatorRecorder() as reference:
        torch.nn.functional.scaled_dot_product_attention(
            heads, heads[:, :2], heads[:, 2:], is_causal=True, enable_gqa=True
        )
    with OperatorRecorder() as recorder:
        model(ids, labels=ids)
    (expected,) = (name for name in reference.names if "scaled_dot_product" in name)
    assert recorder.count_calls(expected) == model.config.num_hidden_layers
