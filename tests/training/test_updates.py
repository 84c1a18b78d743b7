"""Under the real launcher, every ZeRO stage makes the update of one plain PyTorch process."""

import copy
import math
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import ds_lowrank
from ds_lowrank.distributed import process_group
from ds_lowrank.inference.evaluate import evaluate_model
from ds_lowrank.integrations.deepspeed.shards import get_master_shards
from ds_lowrank.recompute.guard import ReplaySchedule
from ds_lowrank.recompute.lowrank import LowRankPass
from ds_lowrank.training import step_metrics
from ds_lowrank.training.memory_monitor import MemoryMonitor
from ds_lowrank.training.step import run_step
from tests.support import assert_within, compute_gradients, make_tiny_config, make_tiny_model, make_token_ids
from tests.training.support import ZERO3_NO_REUSE, ZERO3_PREFETCH, get_master_weights

pytestmark = pytest.mark.untraced
CPU = {"device": "cpu"}
SCATTERED = {"contiguous_gradients": False, "reduce_scatter": False}
STAGES = {
    "0": {"stage": 0},
    "1": {"stage": 1},
    "2": {"stage": 2, "reduce_bucket_size": 100},
    "3": {"stage": 3, "reduce_bucket_size": 100, **ZERO3_NO_REUSE},
    "3-prefetch": {"stage": 3, **ZERO3_PREFETCH},
}
OPTIONS = {
    "1-offload": {"stage": 1, "offload_optimizer": CPU},
    "2-offload": {"stage": 2, "offload_optimizer": CPU},
    "3-offload": {"stage": 3, "offload_optimizer": CPU, "offload_param": CPU, **ZERO3_PREFETCH},
    "1-overlap": {"stage": 1, "overlap_comm": True},
    "2-overlap": {"stage": 2, "overlap_comm": True, "round_robin_gradients": True, "reduce_bucket_size": 10**6},
    "2-scattered": {"stage": 2, **SCATTERED, "allgather_partitions": False},
    "3-scattered": {"stage": 3, **SCATTERED, "overlap_comm": False, **ZERO3_NO_REUSE},
    "3-reuse": {"stage": 3, "stage3_max_reuse_distance": 10**9, "stage3_prefetch_bucket_size": 10**7},
    "3-by-parameter": {"stage": 3, "sub_group_size": 0, "max_live_parameters": 0},
}
LR, DECAY, CLIP = 1.0, 0.01, 0.5
REFERENCES = {}  # results of `run_reference_steps`, which a rank reuses for every ZeRO configuration


def iter_batches(steps):
    """Yield 8 padded sequences per step. One is all padding, so an entire micro-batch can be."""
    for step in range(steps):
        sequences = make_token_ids(8, 32, seed=step).numpy()
        lengths = np.random.default_rng(step).permutation([0, 2, 5, 11, 20, 27, 32, 32])
        for sequence, length in zip(sequences, lengths, strict=True):
            sequence[length:] = -100
        yield sequences


def run_reference_steps(model, steps, optimizer, clip):
    """Train a copy of `model` in plain PyTorch. Return its parameters, and each step's loss and gradient norm."""
    model = copy.deepcopy(model).float()
    ds_lowrank.set_recompute(model, "none")
    groups = []
    for name, parameter in model.named_parameters():
        is_factor = name.endswith((".a", ".b")) and model.config.projection == "crnet"
        lr = optimizer["params"]["lr"] * (0.25 if is_factor else 1)
        groups.append({"params": [parameter], "lr": lr, "weight_decay": DECAY * (parameter.ndim == 2)})
    reference = getattr(torch.optim, optimizer["type"])(groups, **optimizer["params"])
    metrics = []
    for sequences in map(torch.from_numpy, iter_batches(steps)):
        loss = F.cross_entropy(model(sequences.clamp(min=0)).logits[:, :-1].flatten(0, 1), sequences[:, 1:].flatten())
        loss.backward()
        metrics += [loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), clip or math.inf).item()]
        reference.step()
        reference.zero_grad()
    return dict(model.named_parameters()), metrics


class UnloggedMonitor(MemoryMonitor):
    """Skips the allocation log, which takes up to 40% of a two-step test."""

    def start_step(self, log_allocations):
        super().start_step(log_allocations=False)


def create_engine(model, zero, optimizer=None, micro_batch=2, clip=CLIP, extra=None, logged=False, **settings):
    config = {
        "zero_optimization": zero,
        "train_batch_size": 8,
        "train_micro_batch_size_per_gpu": micro_batch,
        "gradient_clipping": clip,
        "optimizer": optimizer or {"type": "SGD", "params": {"lr": LR, "weight_decay": DECAY}},
        "lowrank": settings,
    }
    with patch.object(step_metrics, "MemoryMonitor", MemoryMonitor if logged else UnloggedMonitor):
        return ds_lowrank.initialize(model=model, config=config | (extra or {}))[0]


def check_update(zero, fields=None, frozen=(), optimizer=None, bound=1e-4, steps=2, clip=CLIP, lr=LR, **settings):
    model = make_tiny_model(**{"betas": (0.02, 0.3), "num_hidden_layers": 6} | (fields or {}))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not any(part in name for part in frozen))
    if settings.get("precision") in ("bf16", "fp16"):
        model.to(torch.bfloat16 if settings["precision"] == "bf16" else torch.float16)
    before = {name: parameter.detach().float().clone() for name, parameter in model.named_parameters()}
    optimizer = optimizer or {"type": "SGD", "params": {"lr": lr, "weight_decay": DECAY}}
    if (key := repr((fields, frozen, model.dtype, steps, optimizer, clip))) not in REFERENCES:
        REFERENCES[key] = run_reference_steps(model, steps, optimizer, clip)
    expected, expected_metrics = REFERENCES[key]

    engine, metrics = create_engine(model, zero, optimizer, clip=clip, **settings), []
    for sequences in iter_batches(steps):
        local_loss = run_step(engine, sequences)
        losses = process_group.run_and_all_gather(lambda local_loss=local_loss: local_loss)
        metrics += [sum(losses), engine.step_report["grad_norm"]]
    actual = get_master_weights(engine)
    assert metrics == pytest.approx(expected_metrics, rel=bound)
    assert not clip or expected_metrics[1] > clip
    actual_update = {name: actual[name] - before[name] for name in before}
    assert_within(actual_update, {name: expected[name].detach() - before[name] for name in before}, bound)
    return engine.step_report


@pytest.mark.parametrize("zero", (STAGES | OPTIONS).values(), ids=STAGES | OPTIONS)
def test_update_matches_reference_with_accumulation_clipping_and_replay(rank_pool, zero):
    settings = {"micro_batch": 1, "logged": True} if zero in STAGES.values() else {}
    assert rank_pool(2).run(check_update, zero, **settings)["refreshes"] >= 5


@pytest.mark.parametrize("zero", STAGES.values(), ids=STAGES)
@pytest.mark.parametrize(
    "case",
    [
        {
            "fields": {"family": "olmo", "tie_word_embeddings": True, "num_key_value_heads": 2},
            "checkpoints": 1,
            "steps": 1,
            "lr": 100,
        },
        {"fields": {"projection": "cola"}, "clip": 0, "micro_batch": 2, "offload_codes": True},
        {"optimizer": {"type": "AdamW", "params": {"lr": 0.01, "eps": 1e-4, "weight_decay": DECAY}}, "micro_batch": 4},
    ],
    ids=["olmo-tied", "cola-unclipped", "adamw"],
)
def test_update_matches_reference_for_other_models_and_optimizers(rank_pool, zero, case):
    rank_pool(2).run(check_update, zero, **case)


@pytest.mark.parametrize("frozen", [(), ("norm", "beta"), ("embed",)], ids=["all", "norms-and-beta", "embedding"])
@pytest.mark.parametrize("mode", ["none", "checkpoint", "lowrank"])
def test_zero3_update_matches_reference_with_frozen_parameters(rank_pool, mode, frozen):
    rank_pool(2).run(
        check_update, STAGES["3"], {"num_hidden_layers": 4}, frozen, recompute=mode, micro_batch=4, steps=3
    )


@pytest.mark.parametrize(("stage", "micro_batch"), [(2, 8), (2, 2), (1, 2)])
def test_single_rank_update_is_independent_of_accumulation(rank_pool, stage, micro_batch):
    rank_pool(1).run(check_update, {"stage": stage}, micro_batch=micro_batch)


def test_single_rank_bf16_update_matches_fp32(rank_pool):
    rank_pool(1).run(check_update, {"stage": 2}, precision="bf16", bound=5e-2, steps=1, micro_batch=4)


FP16 = {"fp16": {"loss_scale": 256}}
FP32_ACCUMULATION = {"data_types": {"grad_accum_dtype": "fp32"}}


@pytest.mark.parametrize(
    ("stage", "precision", "extra"),
    [(stage, name, FP16 if name == "fp16" else None) for stage in "0123" for name in ("bf16", "autocast", "fp16")]
    + [(stage, "bf16", FP32_ACCUMULATION) for stage in "0123"],
    ids=str,
)
def test_low_precision_update_matches_fp32(rank_pool, stage, precision, extra):
    bound = 1e-2 if precision == "fp16" else 5e-2
    rank_pool(2).run(check_update, STAGES[stage], precision=precision, extra=extra, bound=bound, steps=1, micro_batch=2)


def count_gathered_layers(zero):
    model = make_tiny_model(0.02, num_hidden_layers=6)
    engine, max_count, layers = create_engine(model, zero, micro_batch=4), 0, model.model.layers

    def count_and_gather(parameter, gather=model.model.shards.gather_parameters):
        nonlocal max_count
        is_gathered = [any(p.ds_status.name != "NOT_AVAILABLE" for p in layer.parameters()) for layer in layers]
        max_count = max(max_count, sum(is_gathered))
        return gather(parameter)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(model.model.shards, "gather_parameters", count_and_gather)
        for sequences in iter_batches(3):
            run_step(engine, sequences)
    assert all(parameter.numel() == 0 for parameter in model.parameters())
    return max_count


@pytest.mark.parametrize(("stage", "allowed"), [("3", [1]), ("3-prefetch", [2, 3])])
def test_replay_leaves_previous_layers_sharded(rank_pool, stage, allowed):
    assert rank_pool(2).run(count_gathered_layers, STAGES[stage]) in allowed


def train_with_evaluation(evaluating):
    engine = create_engine(make_tiny_model(0.05), STAGES["3-prefetch"], micro_batch=2)
    for step, sequences in enumerate(iter_batches(6)):
        if evaluating and step == 3:
            evaluate_model(engine, iter([(sequences[:3], 1), (sequences[3:4, :9], 1)]))
        run_step(engine, sequences)
    return {name: weight.numpy() for name, weight in get_master_weights(engine).items()}


def test_evaluation_between_steps_does_not_change_weights(rank_pool):
    np.testing.assert_equal(*(rank_pool(2).run(train_with_evaluation, evaluating) for evaluating in (True, False)))


def build_and_step(stage, tied):
    config = {"zero_optimization": {"stage": stage}, "train_batch_size": 8}
    torch.manual_seed(0)
    model = ds_lowrank.build_model(make_tiny_config(beta_init=0.75, tie_word_embeddings=tied), config)
    assert all(parameter.numel() == 0 for parameter in model.parameters()) == (stage == 3)
    engine = ds_lowrank.initialize(model=model, config=config)[0]
    weights = {name: weight.numpy() for name, weight in get_master_weights(engine).items()}
    return weights, 2 * run_step(engine, make_token_ids(8).numpy())


@pytest.mark.parametrize("tied", [False, True])
def test_sharded_build_model_initializes_as_specified(rank_pool, tied):
    weights, loss = rank_pool(2).run(build_and_step, 3, tied)
    np.testing.assert_equal(weights, rank_pool(2).run(build_and_step, 0, tied)[0])
    assert loss == pytest.approx(math.log(256), abs=0.1)
    for name, weight in weights.items():
        if name.endswith((".a", ".b")):
            std = (16 * (64 + (160 if "mlp" in name else 64))) ** -0.25 * (0.1 if name.endswith(".b") else 1)
            assert weight.std() == pytest.approx(std, rel=0.1)
        elif weight.ndim == 2:
            assert weight.std() == pytest.approx(0.02, rel=0.1)
        else:
            assert set(weight) == {0.75 if "beta" in name else 1}


def check_skipped_step(zero, cause, **settings):
    """Step 2 of 3 fails. Each rank checks its own master shards, which needs no collective."""
    model = make_tiny_model(0.01, num_hidden_layers=5 if cause == "reconstruction" else 3)
    engine = create_engine(model, zero, {"type": "AdamW", "params": {"lr": 1e-3}}, micro_batch=4, **settings)

    def copy_masters():
        return torch.cat([shard.slice_buffer(shard.flat_buffer) for shard in get_master_shards(engine).values()])

    for step, sequences in enumerate(iter_batches(3), 1):
        before = copy_masters()
        with pytest.MonkeyPatch.context() as monkeypatch:
            if step == 2 and cause == "reconstruction":
                monkeypatch.setattr(LowRankPass, "plan_replays", lambda self: ReplaySchedule())
            elif step == 2 and process_group.get_rank() == 1:
                monkeypatch.setattr(engine, "backward", lambda loss, real=engine.backward: real(loss * math.inf))
            run_step(engine, sequences)
        after = copy_masters()
        assert engine.step_report["skipped"] == (step == 2) == torch.equal(before, after)
        assert after.isfinite().all()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("stage", ["0", "1", "2", "3", "2-offload", "3-offload"])
def test_infinity_on_one_rank_skips_step_on_all_ranks(rank_pool, stage, precision):
    rank_pool(2).run(check_skipped_step, (STAGES | OPTIONS)[stage], "infinity", precision=precision)


@pytest.mark.parametrize("stage", "0123")
def test_reconstruction_error_skips_step(rank_pool, stage):
    rank_pool(2).run(check_skipped_step, STAGES[stage], "reconstruction")


def measure_beta_change(stage, precision):
    model = make_tiny_model(1.0, num_hidden_layers=3)  # bf16's spacing at 1 is 40 times the learning rate
    engine = create_engine(model, STAGES[stage], {"type": "AdamW", "params": {"lr": 1e-4}}, 8, precision=precision)
    for _ in range(50):
        run_step(engine, make_token_ids(8, 4).numpy())
    assert engine.step_report["reconstruction_error"] < 1e-5
    return np.array([weight.item() - 1 for name, weight in get_master_weights(engine).items() if "beta" in name])


@pytest.mark.parametrize(
    ("stage", "precision"), [*((stage, "bf16") for stage in "0123"), ("2", "bf16-lean"), ("3", "bf16-lean")]
)
def test_beta_learns_from_updates_below_bf16_spacing(rank_pool, stage, precision):
    assert 1e-3 < np.abs(rank_pool(1).run(measure_beta_change, stage, precision)).mean() < 1e-2


def measure_bf16_model_update(stage):
    engine = create_engine(make_tiny_model(0.5).bfloat16(), STAGES[stage], {"type": "AdamW", "params": {"lr": 1e-4}}, 8)
    run_step(engine, make_token_ids(8).numpy())
    return (engine.module.get_betas() - 0.5).abs().numpy()


@pytest.mark.parametrize("stage", "023")
def test_bf16_model_trains_in_ds_config_precision(rank_pool, stage):
    assert rank_pool(1).run(measure_bf16_model_update, stage) == pytest.approx(1e-4, rel=0.01)


def measure_accumulation_error(zero, extra=None):
    """Return the relative error of the gradient accumulated over 64 identical micro-batches per rank."""
    model = make_tiny_model(0.5, num_hidden_layers=2).bfloat16()
    ids, name = make_token_ids(1, 8).repeat(64 * process_group.get_world_size(), 1), "lm_head.weight"
    extra = {"train_batch_size": len(ids)} | (extra or {})
    engine = create_engine(model, zero, {"type": "SGD", "params": {"lr": 1}}, 1, clip=0, extra=extra, precision="bf16")
    for _ in range(2):  # no sum may outlive its step
        before, reference = get_master_weights(engine), make_tiny_model(num_hidden_layers=2)
        reference.load_state_dict(before)
        expected = compute_gradients(reference.bfloat16(), "lowrank", ids[:1])[1][name].float()
        run_step(engine, ids.numpy())
    return ((before[name] - get_master_weights(engine)[name] - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize(("world_size", "stage"), [(1, "0"), (1, "1"), (2, "1-overlap"), (1, "2"), (1, "3")])
def test_gradients_accumulate_in_fp32(rank_pool, world_size, stage):
    assert rank_pool(world_size).run(measure_accumulation_error, (STAGES | OPTIONS)[stage]) < 3e-3


def test_grad_accum_dtype_selects_bf16_accumulation(rank_pool):
    assert (
        rank_pool(1).run(measure_accumulation_error, STAGES["1"], {"data_types": {"grad_accum_dtype": "bf16"}}) > 1e-2
    )


def check_set_betas(stage, precision):
    model, betas = make_tiny_model(), torch.full((3, 7), 0.5)
    engine = create_engine(model, STAGES[stage], {"type": "AdamW", "params": {"lr": 1e-5}}, 4, precision=precision)
    model.set_betas(betas)
    run_step(engine, make_token_ids(8).numpy())
    torch.testing.assert_close(model.get_betas(), betas, atol=1e-3, rtol=0)


@pytest.mark.parametrize("stage", "023")
def test_set_betas_updates_master_weights(rank_pool, stage):
    rank_pool(2).run(check_set_betas, stage, "bf16")


def check_plain_deepspeed_update():
    model, ids = make_tiny_model(0.05, num_hidden_layers=6), make_token_ids()
    expected = copy.deepcopy(model)
    ds_lowrank.set_recompute(expected, "none")
    expected(input_ids=ids, labels=ids).loss.backward()
    config = {"zero_optimization": STAGES["3"], "train_batch_size": 4, "zero_allow_untested_optimizer": True}
    engine = process_group.load_deepspeed().initialize(
        model=model, optimizer=torch.optim.SGD(model.parameters(), 1e4), config=config | {"gradient_clipping": 0}
    )[0]
    local_ids = ids[process_group.get_rank() :: 2]
    engine.backward(engine(input_ids=local_ids, labels=local_ids).loss)
    engine.step()
    after = get_master_weights(engine)
    named = dict(expected.named_parameters())
    assert_within(
        {name: named[name].detach() - after[name] for name in named}, {n: 1e4 * p.grad for n, p in named.items()}, 1e-4
    )


def test_plain_deepspeed_update_matches_autograd(rank_pool):
    rank_pool(2).run(check_plain_deepspeed_update)


def list_logged_lrs(scheduler):
    engine = create_engine(make_tiny_model(), STAGES["2"], micro_batch=8, clip=0, extra={"scheduler": scheduler})
    lrs = []
    for sequences in iter_batches(5):
        before = get_master_weights(engine)
        names = ("model.layers.1.mlp.up_proj.a", "model.layers.1.mlp.up_proj.beta")
        reference = make_tiny_model()
        reference.load_state_dict(before)
        ids = torch.from_numpy(sequences)
        reference(input_ids=ids.clamp(min=0), labels=ids).loss.backward()
        gradients = {
            name: reference.get_parameter(name).grad + DECAY * before[name] * (name == names[0]) for name in names
        }
        run_step(engine, sequences)
        after, logged = get_master_weights(engine), engine.step_report["lr"]
        for name, factor in zip(names, (0.25, 1), strict=True):
            torch.testing.assert_close(
                before[name] - after[name], factor * logged * gradients[name], rtol=1e-3, atol=2e-7
            )
        lrs.append(logged)
    return lrs


@pytest.mark.parametrize(
    "scheduler",
    [
        {"type": "WarmupLR", "params": {"warmup_max_lr": 0.5, "warmup_num_steps": 3}},
        {"type": "WarmupCosineLR", "params": {"total_num_steps": 6, "warmup_num_steps": 2}},
        {"type": "OneCycle", "params": {"cycle_min_lr": 0.1, "cycle_max_lr": 0.6, "cycle_first_step_size": 3}},
        {"type": "ExponentialLR", "params": {"gamma": 0.5}},
    ],
    ids=lambda scheduler: scheduler["type"],
)
def test_logged_lr_is_applied_with_lr_factor(rank_pool, scheduler):
    assert len(set(rank_pool(1).run(list_logged_lrs, scheduler))) > 2
