import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from ds_lowrank import set_recompute
from ds_lowrank.errors import UserError
from ds_lowrank.model import causal_lm
from ds_lowrank.model.loss import Head
from tests.support import assert_within, compute_gradients, make_tiny_model, make_token_ids

KINDS = [
    {"projection": "crnet"},
    {"projection": "cola", "family": "olmo", "sliding_window": 6, "num_key_value_heads": 2},
    {"projection": "full", "tie_word_embeddings": True},
]


@pytest.mark.parametrize("fields", KINDS, ids=str)
def test_saved_model_loads_through_auto_class(fields, tmp_path):
    model, ids = make_tiny_model((0.2, 1.0), **fields).eval(), make_token_ids()
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(loaded(ids).logits, model(ids).logits)
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == model.config.tie_word_embeddings


@pytest.mark.parametrize("fields", KINDS, ids=str)
def test_cached_generation_equals_uncached_with_left_padding(fields):
    model, ids = make_tiny_model((0.2, 1.0), initializer_range=0.2, **fields).eval(), make_token_ids(3, 9)
    mask = torch.ones_like(ids)
    mask[0, :4] = 0
    options = {"max_new_tokens": 10, "do_sample": False, "pad_token_id": 0}
    cached = model.generate(ids, attention_mask=mask, **options)
    assert torch.equal(cached, model.generate(ids, attention_mask=mask, use_cache=False, **options))
    assert torch.equal(cached[:1, 4:], model.generate(ids[:1, 4:], attention_mask=mask[:1, 4:], **options))
    assert len(cached[0, 9:].unique()) > 2


def test_packed_position_ids_mask_documents():
    model, ids = make_tiny_model(0.7), make_token_ids(1, 12)
    packed = model(ids, position_ids=torch.cat((torch.arange(5), torch.arange(7)))[None]).logits
    torch.testing.assert_close(packed[:, 5:], model(ids[:, 5:]).logits)


@pytest.mark.parametrize(("projection", "mode"), [("crnet", "lowrank"), ("cola", "lowrank"), ("full", "checkpoint")])
def test_gradient_checkpointing_enable_selects_mode(projection, mode):
    model = make_tiny_model(projection=projection)
    set_recompute(model, "none")
    for _ in range(2):
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": True})
        assert model.model.recompute.mode == mode
    model.gradient_checkpointing_disable()
    assert not model.is_gradient_checkpointing


def test_betas_round_trip_in_site_order():
    model, betas = make_tiny_model(), torch.arange(21.0).view(3, 7)
    model.set_betas(betas)
    assert torch.equal(model.get_betas(), betas)
    assert model.model.layers[2].mlp.gate_proj.beta == betas[1, 4]
    with pytest.raises(UserError, match="shape"):
        model.set_betas(betas.T)


@pytest.mark.parametrize("tied", [False, True])
def test_resized_head_computes_tiled_loss(tied):
    model, ids = make_tiny_model(0.5, tie_word_embeddings=tied), make_token_ids(vocab_size=300)
    model.resize_token_embeddings(300, mean_resizing=False)
    assert isinstance(model.lm_head, Head)
    loss, actual = compute_gradients(model, "lowrank", ids)
    expected_loss, expected = compute_gradients(model, "none", lambda copy: compute_reference_loss(copy, ids))
    torch.testing.assert_close(loss, expected_loss)
    assert_within(actual, expected, 1e-4)


def compute_reference_loss(model, ids):
    return torch.nn.functional.cross_entropy(model(ids).logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def test_loss_calls_wrapped_head():
    model, ids = make_tiny_model(0.5), make_token_ids()
    model.lm_head = torch.nn.Sequential(model.lm_head, torch.nn.Tanhshrink())
    torch.testing.assert_close(model(ids, labels=ids).loss, compute_reference_loss(model, ids))


@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing_enable")
@pytest.mark.parametrize("reentrant", [False, True])
def test_exported_class_supports_gradient_checkpointing(reentrant):
    managed, ids = make_tiny_model((0.2, 1.0)), make_token_ids()
    bare = causal_lm.LowRankForCausalLM(managed.config)
    bare.load_state_dict(managed.state_dict())
    bare.gradient_checkpointing_enable({"use_reentrant": reentrant})
    calls = []
    bare.model.layers[1].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    output = bare(ids, labels=ids)
    output.loss.backward()
    assert len(calls) == 2 and output.logits is not None
    actual = {name: parameter.grad for name, parameter in bare.named_parameters()}
    assert_within(actual, compute_gradients(managed, "none", ids)[1], 1e-5)


def test_package_import_loads_no_torch_and_reads_no_argv():
    program = """import sys; del sys.argv, sys.orig_argv; import ds_lowrank, ds_lowrank.cli
assert not {"torch", "transformers", "deepspeed"} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_model_package_imports_only_torch_and_transformers():
    imported = set()
    for source in Path(causal_lm.__file__).parent.glob("*.py"):
        imported |= set(re.findall(r"^ *(?:from|import) (\w+)[\w.]*(?: import | as |$)", source.read_text(), re.M))
    assert imported - sys.stdlib_module_names == {"torch", "transformers"}
