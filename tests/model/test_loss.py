import pytest
import torch
import torch.nn.functional as F

from ds_lowrank.model.loss import compute_tiled_loss
from tests.support import compute_gradients, make_tiny_model, make_token_ids


def make_inputs(token_count, vocab_size, dtype=torch.float32):
    torch.manual_seed(token_count)
    hidden, weight = torch.randn(token_count, 16), 0.3 * torch.randn(vocab_size, 16)
    targets = torch.randint(vocab_size, (token_count,)).masked_fill(torch.rand(token_count) < 0.2, -100)
    return hidden.to(dtype).requires_grad_(), weight.to(dtype).requires_grad_(), targets


@pytest.mark.parametrize(("token_count", "vocab_size"), [(7, 11), (512, 32_000), (601, 40_000)])
def test_tiled_loss_matches_cross_entropy(token_count, vocab_size):
    hidden, weight, targets = make_inputs(token_count, vocab_size)
    actual, expected = compute_tiled_loss(hidden, weight, targets), F.cross_entropy(hidden @ weight.T, targets)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(3 * loss, (hidden, weight)) for loss in (actual, expected)))


def test_fp16_gradients_do_not_underflow_with_large_count():
    hidden, weight, targets = make_inputs(64, 500, torch.float16)
    actual = torch.autograd.grad(2.0**24 * compute_tiled_loss(hidden, weight, targets, 2**24), weight)[0]
    exact = F.cross_entropy(hidden.float() @ weight.float().T, targets, reduction="sum")
    torch.testing.assert_close(actual, torch.autograd.grad(exact, weight)[0], atol=5e-3, rtol=5e-3)


def test_loss_is_zero_if_all_labels_are_ignored():
    ids = make_token_ids()
    labels = torch.full_like(ids, -100)
    loss, actual = compute_gradients(make_tiny_model(), "lowrank", lambda model: model(ids, labels=labels).loss)
    assert loss == 0
    assert all(not gradient.any() for gradient in actual.values())


def test_num_items_in_batch_divides_loss_sum():
    model, ids = make_tiny_model(), make_token_ids()
    mean = model(input_ids=ids, labels=ids).loss
    torch.testing.assert_close(model(input_ids=ids, labels=ids, num_items_in_batch=1000).loss, mean * 4 * 31 / 1000)


def test_logits_are_skipped_in_training_and_z_loss_in_evaluation():
    model, ids = make_tiny_model(z_loss=0.1), make_token_ids()
    assert model(input_ids=ids, labels=ids).logits is None
    output = model.eval()(input_ids=ids, labels=ids)
    torch.testing.assert_close(output.loss, F.cross_entropy(output.logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()))
