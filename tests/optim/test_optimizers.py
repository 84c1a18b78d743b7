"""LeanAdamW, and user-defined optimizers under ZeRO."""

from functools import partial
from itertools import product

import pytest
import torch
from transformers import Adafactor

import ds_lowrank
from ds_lowrank.errors import UserError
from ds_lowrank.optim.stochastic_rounding import LeanAdamW
from ds_lowrank.optim.zero_compatibility import check_zero_compatibility
from ds_lowrank.training.step import run_step
from tests.config.test_ds_config import resolve_user_config
from tests.support import assert_within, compute_gradients, make_tiny_model, make_token_ids
from tests.training.support import get_master_weights


@pytest.mark.parametrize(("initial", "lr", "tolerance"), [(0.0, 1e-2, 0.03), (1.0, 1e-4, 1.5)])
def test_lean_adamw_matches_torch_adamw(initial, lr, tolerance):
    """At `initial` = 1, updates are 1/40 of the bf16 spacing. The gradient shrinks, and so must exp_avg_sq."""
    generator = torch.Generator().manual_seed(0)
    options = {"lr": lr, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.3}
    expected, actual = (torch.full((20_000,), initial, dtype=dtype) for dtype in (torch.float32, torch.bfloat16))
    reference, optimizer = torch.optim.AdamW([expected], **options), LeanAdamW([actual], **options)
    for step in range(400):
        actual.grad = ((1 + torch.randn(len(actual), generator=generator)) * (1 if step < 100 else 0.2)).bfloat16()
        expected.grad = actual.grad.float()
        reference.step()
        optimizer.step()
    expected_update = expected - initial
    assert ((actual.float() - initial).mean() / expected_update.mean()).item() == pytest.approx(1, rel=0.02)
    assert (actual.float() - expected).norm() < tolerance * expected_update.norm()
    moment_ratio = optimizer.state[actual]["exp_avg_sq"].float().mean() / reference.state[expected]["exp_avg_sq"].mean()
    assert moment_ratio.item() == pytest.approx(1, rel=0.01)


class SignSGD(torch.optim.Optimizer):
    """An optimizer unknown to DeepSpeed. With `relative`, the step scales with each tensor's norm, as in Lamb."""

    def __init__(self, params, lr=0.01, relative=False):
        super().__init__(params, {"lr": lr, "relative": relative})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter -= group["lr"] * (parameter.norm() if group["relative"] else 1) * parameter.grad.sign()


@pytest.mark.parametrize(
    ("factory", "is_compatible"),
    [
        *product([torch.optim.AdamW, torch.optim.RMSprop, torch.optim.Adadelta, SignSGD], [True]),
        (partial(torch.optim.SGD, lr=0, momentum=0.9), True),
        *product([Adafactor, torch.optim.Adafactor, torch.optim.Muon, partial(SignSGD, relative=True)], [False]),
    ],
)
def test_zero_compatibility_accepts_only_elementwise_optimizers(factory, is_compatible):
    optimizer = factory([weight := torch.ones(2, 2)])
    check_zero_compatibility(optimizer, resolve_user_config(zero_stage=0).zero_config)
    if is_compatible:
        check_zero_compatibility(optimizer, resolve_user_config(zero_stage=2).zero_config)
    else:
        with pytest.raises(UserError, match="cannot train under ZeRO stage 2"):
            check_zero_compatibility(optimizer, resolve_user_config(zero_stage=2).zero_config)
    assert (weight.sum(), len(optimizer.state)) == (4, 0)


def run_user_optimizer(stage, factory, is_instance, precision="fp32"):
    model, ids = make_tiny_model(0.5), make_token_ids()
    expected = make_tiny_model(0.5)
    before = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    config = {"zero_optimization": {"stage": stage}, "train_batch_size": 4, "gradient_clipping": 0}
    config |= {"zero_allow_untested_optimizer": True, "lowrank": {"precision": precision, "lr_factor": 1}}
    optimizer = factory(model.parameters()) if is_instance else factory
    try:
        engine, *_ = ds_lowrank.initialize(model=model, optimizer=optimizer, config=config)
    except UserError as error:
        return str(error)
    run_step(engine, ids.numpy())
    for name, gradient in compute_gradients(expected, "none", ids)[1].items():
        expected.get_parameter(name).grad = gradient
    factory(expected.parameters()).step()
    updates = (get_master_weights(engine), dict(expected.named_parameters()))
    assert_within(*({name: after[name].detach() - before[name] for name in before} for after in updates), 1e-3)
    return "correct"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((0, partial(Adafactor, lr=0.01, relative_step=False), True), "correct"),
        ((2, Adafactor, True), "Adafactor cannot train under ZeRO stage 2"),
        ((3, Adafactor, False), "Adafactor cannot train under ZeRO stage 3"),
        ((2, partial(torch.optim.SGD, lr=7.0), False), "correct"),
        ((2, torch.optim.AdamW, True, "bf16-lean"), "β would never move"),
    ],
)
def test_user_optimizer_is_correct_or_rejected(rank_pool, arguments, expected):
    assert expected in rank_pool(2).run(run_user_optimizer, *arguments)
