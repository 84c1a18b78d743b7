"""Every attention implementation, and windows and packed documents with no dense mask."""

import copy
import inspect
import random
from itertools import accumulate, pairwise

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_mask
from transformers import AttentionInterface, AutoModel, ContinuousBatchingConfig, GenerationConfig, StaticCache

from ds_lowrank.model import attention, varlen_attention
from ds_lowrank.model.local_attention import (
    PackedDocuments,
    create_local_mask,
    pack_documents,
    supports_packed_documents,
)
from ds_lowrank.model.positions import Positions
from ds_lowrank.model.sdpa_backends import disable_cudnn
from ds_lowrank.model.varlen_attention import check_varlen, compute_offsets
from tests.support import (
    SCALINGS,
    OperatorRecorder,
    assert_within,
    compute_gradients,
    make_tiny_config,
    make_tiny_model,
    make_token_ids,
)

CPU = torch.device("cpu")
SMALL = {"hidden_size": 32, "intermediate_size": 32, "rank": 8, "num_key_value_heads": 2, "initializer_range": 0.2}


def sample_lengths(seq_len, rng):
    sizes = []
    while (left := seq_len - sum(sizes)) > 0:
        sizes.append(min(left, rng.randint(1, rng.choice([3, 200, 1200]))))
    return sizes


def make_position_ids(documents):
    return torch.stack([torch.cat([torch.arange(size) for size in sequence]) for sequence in documents])


@pytest.mark.parametrize("seed", range(24))
def test_local_attention_matches_dense_mask(seed):
    rng = random.Random(seed)
    seq_len, window = rng.choice([37, 512, 513, 1100]), rng.choice([None, 1, 30, 256, 700])
    documents = [sample_lengths(seq_len, rng) for _ in range(2)] if seed % 3 else None
    position_ids = make_position_ids(documents or [[seq_len]] * 2)
    distance = torch.arange(seq_len)[:, None] - torch.arange(seq_len)
    dense = ((distance >= 0) & (distance <= position_ids[..., None]) & (distance < (window or seq_len)))[:, None]
    mask = create_local_mask(documents, seq_len, window, torch.float64, torch.device("cpu"))
    if mask is None:
        assert torch.equal(dense, (distance >= 0).expand_as(dense))
        return
    *values, grad_output = torch.randn(4, 2, seq_len, 2, 4, dtype=torch.float64, requires_grad=True)
    expected = F.scaled_dot_product_attention(*(y.transpose(1, 2) for y in values), dense).transpose(1, 2)
    actual = mask.compute_attention(*values)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, values, grad_output) for y in (actual, expected)))
    torch.testing.assert_close(mask[1:].compute_attention(*(y[1:] for y in values)), expected[1:])


@pytest.mark.parametrize("source", ["nothing", "position_ids", "attention_mask"])
def test_local_attention_allocates_no_quadratic_tensor(source):
    model, ids = make_tiny_model(0.5, **SMALL, num_hidden_layers=2, sliding_window=100), make_token_ids(1, 2048)
    inputs = {"position_ids": make_position_ids([[40, 8, 2000]]), "attention_mask": (torch.arange(2048) > 9)[None]}
    with OperatorRecorder() as recorder:
        model(ids, labels=ids, **({source: inputs[source]} if source in inputs else {})).loss.backward()
    assert recorder.max_numel <= 2048 * 512


@pytest.mark.parametrize("seq_len", [40, 600])
@pytest.mark.parametrize("source", ["nothing", "position_ids", "attention_mask"])
def test_eager_equals_sdpa(source, seq_len):
    model, ids = make_tiny_model(0.5, **SMALL, sliding_window=24), make_token_ids(2, seq_len)
    is_token = torch.ones_like(ids, dtype=torch.bool)
    inputs = {"position_ids": make_position_ids([[9, 1, seq_len - 10], [seq_len]])} if source == "position_ids" else {}
    if source == "attention_mask":
        is_token[0, :5] = is_token[1, -7:] = False
        inputs = {"attention_mask": is_token.long()}
    eager = copy.deepcopy(model)
    eager.set_attn_implementation("eager")

    def compute_loss(model):
        return model(ids, labels=ids.where(is_token & is_token.roll(1, 1), -100), **inputs).loss

    expected = compute_gradients(model, "none", compute_loss)[1]
    assert_within(compute_gradients(eager, "lowrank", compute_loss, tile_tokens=seq_len)[1], expected, 1e-4)
    with torch.no_grad():  # with a cache
        actual = eager.eval()(ids, output_attentions=True, **inputs)
        expected = model.eval()(ids, **inputs)
    torch.testing.assert_close(actual.logits[is_token], expected.logits[is_token], atol=1e-4, rtol=0)
    assert [weights.shape for weights in actual.attentions] == [(2, 4, seq_len, seq_len)] * 4


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_matches_sdpa_and_supports_tiles():
    model, ids = make_tiny_model(0.5, **SMALL, sliding_window=8).eval(), make_token_ids(2, 24)
    positions = make_position_ids([[24], [5, 19]])
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        expected = model(ids, position_ids=positions).logits
        model.set_attn_implementation("flex_attention")
        torch.testing.assert_close(model(ids, position_ids=positions).logits, expected, atol=1e-4, rtol=0)
        batch_positions = Positions.from_batch(model.config, expected, None, positions, None, torch.float32)
    second = create_mask(batch_positions.slice_tokens(slice(24, 48)).mask.mask_mod, 1, 1, 24, 24, "cpu")
    assert torch.equal(second[0, 0], torch.block_diag(torch.ones(5, 5), torch.ones(19, 19)).tril().bool())


def test_dispatch_calls_registered_attention_function():
    def compute_attention(module, q, k, v, mask, *, scaling, sliding_window, instances, **_):
        assert "= ALL_ATTENTION_FUNCTIONS." in inspect.getsource(module.forward)  # how vLLM finds it
        instances.append((module.layer_idx, sliding_window, mask))
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scaling, enable_gqa=True)
        return attended.transpose(1, 2).reshape(q.shape[2], -1), None

    AttentionInterface.register("served", compute_attention)
    model = AutoModel.from_config(make_tiny_config(**SMALL, sliding_window=64)).eval()
    ids, calls = make_token_ids(1), []
    expected = model(ids).last_hidden_state
    assert model.is_backend_compatible()
    model.config._attn_implementation = "served"
    actual, *_ = model(ids, position_ids=torch.arange(32)[None], use_cache=False, instances=calls, return_dict=False)
    torch.testing.assert_close(actual, expected)
    assert calls == [(0, 64, None), (1, 64, None), (2, 64, None), (3, None, None)]


@pytest.mark.parametrize("fields", [{}, {"projection": "cola", "family": "olmo", "sliding_window": 6}], ids=str)
def test_continuous_batching_equals_greedy_generation(fields):
    model = make_tiny_model((0.2, 1.0), **SMALL, **fields).eval()
    prompts = [make_token_ids(1, seq_len, seed=seq_len) for seq_len in (3, 21, 9)]
    greedy = GenerationConfig(max_new_tokens=8, do_sample=False, eos_token_id=-1, pad_token_id=0)
    expected = [model.generate(ids, generation_config=greedy)[0, -8:].tolist() for ids in prompts]
    batching = ContinuousBatchingConfig(num_blocks=32, max_batch_tokens=16)
    results = model.generate_batch([ids[0].tolist() for ids in prompts], greedy, batching, progress_bar=False)
    assert [result.generated_tokens for result in results.values()] == expected
    assert len({token for sequence in expected for token in sequence}) > 8


@pytest.mark.parametrize("seq_len", [48, 700])
@pytest.mark.parametrize(
    ("mode", "fields"),
    [
        ("none", {}),
        ("checkpoint", {"projection": "full", "family": "qwen3"}),
        ("lowrank", {"sliding_window": 16}),
        ("lowrank", {"projection": "cola", "family": "olmo"}),
    ],
    ids=str,
)
def test_packed_sequence_matches_separate_documents(mode, fields, seq_len):
    model, ids = make_tiny_model(0.5, **SMALL, **fields), make_token_ids(2, seq_len)
    documents = [[7, 1, seq_len - 28, 20], [seq_len]]
    labels = ids.clone()
    labels[0, list(accumulate(documents[0][:-1]))] = -100

    def run_separately(model):
        parts = [part[None] for sequence, sizes in zip(ids, documents, strict=True) for part in sequence.split(sizes)]
        return sum(model(part, labels=part, num_items_in_batch=2 * seq_len - 5).loss for part in parts)

    def run_packed(model):
        return model(ids, labels=labels, document_lengths=documents).loss

    expected_loss, expected = compute_gradients(model, "none", run_separately)
    loss, actual = compute_gradients(model, mode, run_packed, tile_tokens=seq_len)
    torch.testing.assert_close(loss, expected_loss)
    assert_within(actual, expected, 1e-4)


def test_model_compiles_as_one_graph():
    model = make_tiny_model(0.5, **SMALL, num_hidden_layers=2, sliding_window=8, rope_scaling=SCALINGS["yarn"]).eval()
    inputs = {"input_ids": make_token_ids(1, 20), "position_ids": torch.arange(20)[None], "use_cache": False}
    with torch.no_grad():
        actual = torch.compile(model, backend="eager", fullgraph=True)(**inputs)
        torch.testing.assert_close(actual.logits, model(**inputs).logits)


def compute_varlen_reference(q, k, v, query_offsets, key_offsets, max_query_length, max_key_length, *, window_size):
    """The documented behavior of `varlen_attn` in torch 2.11, with the flash backend's preconditions."""
    offsets, (left, right) = query_offsets.tolist(), window_size
    assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert query_offsets.dtype == torch.int32 and key_offsets is query_offsets and q.shape == k.shape == v.shape
    assert offsets[0] == 0 and offsets[-1] == len(q) and right == 0
    outputs = []
    for start, end in pairwise(offsets):
        assert 0 <= end - start <= max_query_length == max_key_length
        distance = torch.arange(end - start)[:, None] - torch.arange(end - start)
        mask = (distance >= 0) & (distance <= (left if left >= 0 else end))
        if end > start:
            heads = (y[None, start:end].transpose(1, 2) for y in (q, k, v))
            outputs.append(F.scaled_dot_product_attention(*heads, mask)[0].transpose(0, 1))
    return torch.cat(outputs)


@pytest.fixture
def install_varlen(monkeypatch):
    """Routes the CPU through variable-length attention with a mock kernel, and returns the list of its calls."""

    def install_function(function=compute_varlen_reference):
        calls = []

        def record_call(*arguments, **keywords):
            calls.append(arguments)
            return function(*arguments, **keywords)

        monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", record_call)
        monkeypatch.setattr(varlen_attention, "has_flash_kernel", lambda *_: True)
        return calls

    yield install_function
    check_varlen.cache_clear()


@pytest.mark.parametrize("seed", range(8))
def test_pack_documents_returns_positions_and_offsets(seed):
    rng = random.Random(seed)
    batch_size, seq_len, padding = rng.randint(1, 4), rng.choice([1, 7, 300]), rng.choice([0, 5])
    documents = [sample_lengths(seq_len, rng) for _ in range(batch_size)]
    sizes = [size for sequence in documents for size in sequence]
    position_ids, capacity = pack_documents(documents, batch_size, seq_len)
    assert torch.equal(position_ids, make_position_ids(documents)) and capacity == len(sizes)
    assert compute_offsets(position_ids, capacity + padding).tolist() == list(accumulate([0, *sizes, *[0] * padding]))


@pytest.mark.parametrize(
    ("documents", "message"),
    [
        ([[8]], "2 lists of positive lengths that sum to 8"),
        ([[8], [8, 0]], "2 lists of positive lengths"),
        (PackedDocuments(make_position_ids([[8]]), 2), r"shape \(2, 8\)"),
        (PackedDocuments(make_position_ids([[8], [8]]), 1), "capacity of 2 or more"),
        (PackedDocuments(make_position_ids([[8], [3, 5]]), 2), "at most `capacity` documents"),
        (PackedDocuments(make_position_ids([[8], [8]]) + 1, 2), "start each sequence at 0"),
    ],
)
def test_invalid_documents_are_rejected(documents, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        make_tiny_model(0.5, **SMALL)(make_token_ids(2, 8), document_lengths=documents)


@pytest.mark.parametrize("mode", ["none", "checkpoint", "lowrank"])
@pytest.mark.parametrize("source", ["nothing", "lists", "position_ids", "packed", "packed without varlen"])
def test_varlen_gradients_match_eager_attention(monkeypatch, install_varlen, source, mode):
    model, ids = make_tiny_model(0.5, **SMALL, sliding_window=6), make_token_ids(3, 20)
    documents = [[20]] * 3 if source == "nothing" else [[7, 1, 12], [20], [1, 18, 1]]
    position_ids, eager = make_position_ids(documents), copy.deepcopy(model)
    eager.set_attn_implementation("eager")
    expected = compute_gradients(eager, "none", lambda model: model(ids, labels=ids, position_ids=position_ids).loss)[1]
    inputs = {"nothing": {}, "lists": {"document_lengths": documents}, "position_ids": {"position_ids": position_ids}}
    inputs = inputs.get(source, {"document_lengths": PackedDocuments(position_ids, 9)})

    calls = [] if source == "packed without varlen" else install_varlen()
    assert supports_packed_documents(model.config, CPU, torch.float32)
    assert not supports_packed_documents(eager.config, CPU, torch.float32)
    monkeypatch.setattr(varlen_attention, "check_varlen", lambda *_: True)  # its tolerance is for 16 bits
    actual = compute_gradients(model, mode, lambda model: model(ids, labels=ids, **inputs).loss, tile_tokens=40)[1]
    assert_within(actual, expected, 1e-4)
    if source != "packed without varlen":
        layer_count, tile_count = 3 if source == "nothing" else 4, 2 if mode == "lowrank" else 1
        assert len(calls) == layer_count * tile_count * (1 if mode == "none" else 2)
        assert len({id(arguments[3]) for arguments in calls}) == tile_count  # the offsets


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_self_check_runs_once_and_preserves_rng_state(install_varlen, caplog, dtype):
    calls, rng_state = install_varlen(), torch.get_rng_state()
    with torch.inference_mode():
        assert varlen_attention.supports_varlen(CPU, dtype, 64) and varlen_attention.supports_varlen(CPU, dtype, 64)
    assert len(calls) == 3 and not caplog.records
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize("defect", ["window", "documents", "empty sequences", "q", "k", "v", "exception"])
def test_defective_kernel_falls_back_with_one_warning(install_varlen, caplog, defect):
    def compute_with_defect(q, k, v, offsets, _, *lengths, window_size):
        if defect == "exception":
            raise RuntimeError("no kernel image")
        if defect == "window" and window_size[0] >= 0:
            window_size = (window_size[0] + 1, 0)
        if defect == "documents":
            offsets = torch.cat((offsets[:1], offsets[2:]))
        inputs = {"q": q, "k": k, "v": v}
        if defect in inputs:
            inputs[defect].register_hook(lambda gradient: gradient * 1.1)
        output = compute_varlen_reference(q, k, v, offsets, offsets, *lengths, window_size=window_size)
        return output * torch.nan if defect == "empty sequences" and offsets[-1] == offsets[-2] else output

    model, ids = make_tiny_model(0.5, **SMALL, sliding_window=6).bfloat16(), make_token_ids(2, 20)
    expected = model(ids, document_lengths=[[7, 13], [20]]).logits
    install_varlen(compute_with_defect)
    for _ in range(2):
        assert torch.equal(model(ids, document_lengths=[[7, 13], [20]]).logits, expected)
    assert ["failed its self-check" in record.message for record in caplog.records] == [True]


@pytest.mark.parametrize("scaling", [None, *SCALINGS])
@pytest.mark.parametrize("uses_varlen", [False, True])
def test_positions_need_no_host_tensor_and_no_device_read(monkeypatch, scaling, uses_varlen):
    """A meta tensor raises on a read and on a data-dependent shape."""
    config = make_tiny_model(0.5, **SMALL, sliding_window=6, rope_scaling=SCALINGS.get(scaling)).config
    embeddings, packed = torch.empty(2, 20, 32, device="meta"), pack_documents([[7, 13], [20]], 2, 20).to("meta")
    monkeypatch.setattr("ds_lowrank.model.local_attention.supports_varlen", lambda *_: uses_varlen)
    monkeypatch.setattr(torch, "tensor", None)  # it copies from the host without passing the dispatcher
    heads = torch.empty(1, 20, 4, 8, device="meta", requires_grad=True)
    with OperatorRecorder() as recorder:
        for documents in (None, packed):
            positions = Positions.from_batch(config, embeddings, None, None, None, torch.float32, documents)
            positions.slice_tokens(slice(20, 40)).sliding_mask.compute_attention(heads, heads, heads).sum().backward()
    assert recorder.device_types == {"meta"}


@pytest.fixture
def cudnn_flags(monkeypatch):
    """Whether cuDNN was enabled at each call of SDPA."""
    flags, attend = [], F.scaled_dot_product_attention

    def record_flag(*arguments, **keywords):
        flags.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*arguments, **keywords)

    monkeypatch.setattr(F, "scaled_dot_product_attention", record_flag)
    return flags


@pytest.mark.parametrize("mode", ["checkpoint", "lowrank"])
@pytest.mark.parametrize(
    ("seq_len", "inputs", "expected"),
    [
        (128, {}, True),
        (128, {"attention_mask": torch.ones(1, 128)}, True),
        (120, {}, False),
        (128, {"attention_mask": (torch.arange(128) > 3)[None]}, False),
        (128, {"document_lengths": [[100, 28]]}, False),
    ],
)
def test_training_uses_cudnn_only_unmasked_and_aligned(cudnn_flags, mode, seq_len, inputs, expected):
    model, ids = make_tiny_model(0.5, **SMALL, num_hidden_layers=2), make_token_ids(1, seq_len)
    compute_gradients(model, mode, lambda model: model(ids, labels=ids, **inputs).loss)
    assert cudnn_flags == [expected] * 4
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_evaluation_and_generation_do_not_use_cudnn(cudnn_flags):
    model, ids = make_tiny_model(0.5, **SMALL, num_hidden_layers=2).eval(), make_token_ids(1, 128)
    with torch.no_grad():
        model(ids, labels=ids)
    model(ids, use_cache=True)
    model.generate(ids, max_new_tokens=2, min_new_tokens=2)
    assert cudnn_flags == [False] * 8


def test_disable_cudnn_preserves_selected_backends():
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION), disable_cudnn(CPU):
        assert torch.backends.cuda.cudnn_sdp_enabled()
    with sdpa_kernel(SDPBackend.MATH):
        with disable_cudnn(CPU):
            assert not torch.backends.cuda.flash_sdp_enabled()
        assert not torch.backends.cuda.cudnn_sdp_enabled()
    with pytest.raises(KeyError), disable_cudnn(CPU):
        raise KeyError
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_disable_cudnn_compiles_with_static_cache(monkeypatch):
    gpu, graphs = torch.device("cuda"), []
    monkeypatch.setattr(attention, "disable_cudnn", lambda _: disable_cudnn(gpu))
    model, ids = make_tiny_model(0.5, **SMALL, num_hidden_layers=2).eval(), make_token_ids(1, 6)

    def record_graph(graph, _):
        graphs.append(graph)
        return graph

    with torch.no_grad():
        cache = StaticCache(config=model.config, max_cache_len=8)
        model(ids[:, :5], past_key_values=cache)
        actual = torch.compile(model, backend=record_graph, fullgraph=True)(ids[:, 5:], past_key_values=cache)
        torch.testing.assert_close(actual.logits, model(ids).logits[:, 5:], atol=1e-4, rtol=0)
    assert "sdpa_kernel" in graphs[0].code
    assert torch.backends.cuda.cudnn_sdp_enabled()
