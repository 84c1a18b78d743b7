"""Muon matches single-process torch.optim.Muon, however ZeRO shards the matrices."""

import copy
import random
import statistics
from collections import ChainMap
from functools import cache
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

import ds_lowrank
from ds_lowrank.config.merge import merge_config
from ds_lowrank.config.resolve import resolve_config
from ds_lowrank.distributed import process_group
from ds_lowrank.errors import UserError
from ds_lowrank.integrations.deepspeed.shards import get_master_shards
from ds_lowrank.model import LowRankConfig
from ds_lowrank.model.causal_lm import LowRankForCausalLM
from ds_lowrank.optim import newton_schulz
from ds_lowrank.optim.muon import Muon
from ds_lowrank.optim.newton_schulz import ShardedMatrix, assign_matrices_to_ranks, count_newton_schulz_flops
from ds_lowrank.settings import JobConfig
from ds_lowrank.settings.zero_config import MUON_CHUNK
from ds_lowrank.training.step import run_step
from tests.config.test_ds_config import resolve_user_config
from tests.support import compute_errors, make_tiny_model, make_token_ids
from tests.training.support import (
    assert_same_run,
    call_train,
    get_master_weights,
    load_last_state,
    load_metrics,
    run_train,
    stop_after_step,
)
from tests.training.test_updates import OPTIONS, STAGES, create_engine

pytestmark = pytest.mark.untraced
ZERO_BLOCKS = STAGES | OPTIONS
LR, DECAY, CLIP, EPS, STEPS = 0.004, 0.5, 0.5, 1e-4, 3
MUON = {"type": "Muon", "params": {"lr": LR, "weight_decay": DECAY, "betas": [0.9, 0.999], "eps": EPS}}


def patch_matmul_dtype(dtype):
    """torch.optim.Muon multiplies in bf16 even on a CPU that only emulates it."""
    return patch.object(newton_schulz, "get_matmul_dtype", lambda _device: dtype)


def build_small_model():
    """No matrix size is divisible by 3, and all weights are exact in both 16-bit types."""
    shape = {"num_hidden_layers": 3, "hidden_size": 32, "intermediate_size": 56, "rank": 7, "num_key_value_heads": 2}
    return make_tiny_model(0.5, **shape).half().bfloat16().float()


def make_batch(step):
    return make_token_ids(12, 16, seed=step)


@cache
def run_reference_steps(micro_batch_count=1, dtype=torch.float32):
    """Return the total update, the first momenta and the gradient norms. `micro_batch_count` varies the rounding."""
    model = build_small_model()
    ds_lowrank.set_recompute(model, "none")
    named, before = dict(model.named_parameters()), copy.deepcopy(model.state_dict())
    muon_groups, adamw_groups, norms = [], [], []
    for name, parameter in named.items():
        lr = LR * (0.5 if name.endswith((".a", ".b")) else 4 if "embed" in name else 1)
        groups = muon_groups if "proj" in name and parameter.ndim == 2 else adamw_groups
        groups.append({"params": [parameter], "lr": lr, "weight_decay": DECAY if parameter.ndim == 2 else 0.0})
    muon = torch.optim.Muon(muon_groups, adjust_lr_fn="match_rms_adamw")
    adamw = torch.optim.AdamW(adamw_groups, eps=EPS)
    for step in range(STEPS):
        replica = copy.deepcopy(model).to(dtype)
        for ids in make_batch(step).chunk(micro_batch_count):
            logits = replica(ids).logits[:, :-1].flatten(0, 1).float()
            (F.cross_entropy(logits, ids[:, 1:].flatten()) / micro_batch_count).backward()
        for name, parameter in replica.named_parameters():
            named[name].grad = parameter.grad.float()
        norms.append(torch.nn.utils.clip_grad_norm_(named.values(), CLIP).item())
        muon.step()
        adamw.step()
        if step == 0:
            momenta = {name: muon.state[p]["momentum_buffer"].clone() for name, p in named.items() if p in muon.state}
    return {name: named[name].detach() - before[name] for name in named}, momenta, norms


def run_engine_steps(zero, precision="fp32", extra=None, round_size=MUON_CHUNK):
    """Return an engine's results as in `run_reference_steps`, and each rank's FLOPs. One extra step overflows."""
    model, extra = build_small_model(), {"train_batch_size": 12} | (extra or {})
    before, norms, flops = copy.deepcopy(model.state_dict()), [], []
    engine = create_engine(model, zero, MUON, clip=CLIP, extra=extra, precision=precision, lr_factor=0.5)

    def count_flops(matrices, steps, original=newton_schulz.run_newton_schulz):
        flops.append(len(matrices) * count_newton_schulz_flops(matrices.shape[1:]))
        return original(matrices, steps)

    patches = patch.multiple(newton_schulz, run_newton_schulz=count_flops, MUON_CHUNK=round_size)
    with patch_matmul_dtype(torch.bfloat16), patches:
        for step in range(STEPS):
            run_step(engine, make_batch(step).numpy())
            norms.append(engine.step_report["grad_norm"])
            if step == 0:
                momenta = gather_momenta(engine)
                run_overflow_step(engine)
    after = get_master_weights(engine)
    update = {name: (after[name] - before[name]).numpy() for name in after}
    return update, momenta, norms, process_group.run_and_all_gather(lambda: sum(flops))


def run_overflow_step(engine):
    backward, factor = engine.backward, torch.inf if process_group.get_rank() == 1 else 1
    with patch.object(engine, "backward", lambda loss: backward(loss * factor)):
        run_step(engine, make_batch(9).numpy())


def gather_momenta(engine):
    local = {}
    for name, shard in get_master_shards(engine).items():
        if "momentum_buffer" in (state := engine.basic_optimizer.state[shard.flat_buffer]):
            assert state.keys() == {"momentum_buffer", "step"}
            local[name, shard.start] = shard.slice_buffer(state["momentum_buffer"]).tolist()
    momenta = {}
    for (name, _), values in sorted(ChainMap(*process_group.run_and_all_gather(lambda: local)).items()):
        momenta[name] = momenta.get(name, []) + values
    return momenta


def assert_within_noise(actual, expected, baseline):
    """Assert that `actual` is at most twice as far from `expected` as `baseline` is."""
    actual = compute_errors({name: torch.as_tensor(value) for name, value in actual.items()}, expected)
    noise = compute_errors(baseline, expected).values()
    assert max(actual.values()) <= 2 * max(noise), max(actual, key=actual.get)
    assert statistics.fmean(actual.values()) <= 2 * statistics.fmean(noise)


@pytest.mark.parametrize(
    ("world_size", "zero_name"),
    [*((2, name) for name in "0123"), (2, "3-by-parameter"), (2, "1-offload")]
    + [(3, name) for name in (*"0123", "2-offload", "3-offload")],
)
def test_sharded_update_matches_torch_muon(rank_pool, world_size, zero_name):
    rounds = {"round_size": 500} if world_size == 3 else {}  # many small rounds, or one
    update, momenta, norms, flops = rank_pool(world_size).run(run_engine_steps, ZERO_BLOCKS[zero_name], **rounds)
    expected, expected_momenta, expected_norms = run_reference_steps()
    assert_within_noise(update, expected, run_reference_steps(6)[0])
    assert min(expected_norms) > CLIP
    assert norms == pytest.approx(expected_norms, rel=1e-3)
    actual = {name: torch.tensor(values).view_as(expected_momenta[name]) for name, values in momenta.items()}
    assert max(compute_errors(actual, expected_momenta).values()) < 1e-4
    assert sum(flops) == STEPS * sum(count_newton_schulz_flops(tensor.shape) for tensor in expected_momenta.values())
    assert max(flops) < 1.15 * statistics.fmean(flops)


@pytest.mark.parametrize(
    ("world_size", "zero_name", "precision"),
    [(2, "0", "bf16"), (3, "1", "fp16"), (3, "2", "bf16"), (2, "3", "fp16"), (2, "3-offload", "bf16")],
)
def test_16_bit_update_is_as_accurate_as_torch_muon(rank_pool, world_size, zero_name, precision):
    extra = {"fp16": {"initial_scale_power": 10, "hysteresis": 1}} if precision == "fp16" else None
    update, *_ = rank_pool(world_size).run(run_engine_steps, ZERO_BLOCKS[zero_name], precision, extra)
    dtype = torch.float16 if precision == "fp16" else torch.bfloat16
    assert_within_noise(update, run_reference_steps()[0], run_reference_steps(6, dtype)[0])


@pytest.mark.parametrize("options", [{}, {"nesterov": False, "momentum": 0.5, "ns_steps": 2}], ids=str)
@pytest.mark.parametrize("matmul_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_unsharded_update_matches_torch_muon(options, matmul_dtype):
    torch.manual_seed(0)
    initial_weights = [torch.randn(shape) for shape in ((24, 8), (8, 24), (16, 16), (1, 9), (9, 1), (8, 24))]
    actual_weights, expected_weights = ([weight.clone() for weight in initial_weights] for _ in range(2))
    hyperparameters = {"lr": 0.1, "weight_decay": 0.2, **options}
    muon = Muon([{"params": actual_weights, "muon": True}], **hyperparameters)
    reference = torch.optim.Muon(expected_weights, adjust_lr_fn="match_rms_adamw", **hyperparameters)
    for step in range(4):
        for actual, expected in zip(actual_weights[: 6 - step % 2], expected_weights, strict=False):
            actual.grad = torch.randn_like(actual) if step else torch.zeros_like(actual)
            expected.grad = actual.grad.clone()
        with patch_matmul_dtype(matmul_dtype):
            muon.step()
        reference.step()
        muon.zero_grad()
        reference.zero_grad()
    for actual, expected, initial in zip(actual_weights, expected_weights, initial_weights, strict=True):
        assert (actual - expected).norm() < 0.03 * (expected - initial).norm()


def test_lean_muon_accumulates_updates_below_bf16_spacing():
    torch.manual_seed(0)
    exact, lean, mean_gradient = torch.ones(32, 64), torch.ones(32, 64, dtype=torch.bfloat16), torch.randn(32, 64)
    optimizers = [Muon([{"params": [weight], "muon": True}], lr=1e-3, weight_decay=0.1) for weight in (exact, lean)]
    for _ in range(200):
        exact.grad = mean_gradient + torch.randn(32, 64)
        lean.grad = exact.grad.bfloat16()
        for optimizer in optimizers:
            optimizer.step()
    expected, actual = (exact - 1).flatten(), (lean.float() - 1).flatten()
    assert (actual.dot(expected) / expected.dot(expected)).item() == pytest.approx(1, rel=0.05)
    assert optimizers[1].state[lean]["momentum_buffer"].dtype == torch.bfloat16


@pytest.mark.parametrize("seed", range(4))
def test_matrix_assignment_is_bounded_and_balanced(seed):
    generator = random.Random(seed)
    world_size, preset = generator.choice([2, 3, 8]), generator.choice(["crnet-1b", "cola-1b", "full-1b"])
    with torch.device("meta"):
        layers = LowRankForCausalLM(LowRankConfig.from_preset(preset)).model.layers
    matrices = [ShardedMatrix(p.shape, (), p) for p in layers.parameters() if p.ndim == 2]
    loads, assignments = [0] * world_size, []
    for start in range(0, len(matrices), 50):
        for by_owner in assign_matrices_to_ranks(matrices[start : start + 50], loads):
            assignments += by_owner
    assert sorted(id(matrix) for local in assignments for matrix in local) == sorted(map(id, matrices))
    assert max(sum(matrix.size for matrix in local) for local in assignments) <= 2 * max(MUON_CHUNK, 2048 * 5472)
    assert max(loads) <= 1.15 * statistics.fmean(loads)


@pytest.mark.parametrize(
    "settings",
    [{"zero_stage": 0, "precision": "bf16"}, {"deepspeed_config": "zero2-offload"}, {"deepspeed_config": "zero3-lean"}],
    ids=str,
)
def test_muon_resume_is_bit_identical(rank_pool, tmp_path, settings):
    rank_pool(2).run(run_train, tmp_path / "uninterrupted", optimizer="muon", steps=4, **settings)
    rank_pool(2).run(stop_after_step, 2, tmp_path / "resumed", optimizer="muon", steps=4, **settings)
    assert "Resuming from step 2" in rank_pool(2).run(call_train, tmp_path / "resumed")
    assert_same_run(tmp_path / "resumed", tmp_path / "uninterrupted")
    assert "model.layers.1.mlp.up_proj.a|momentum_buffer" in load_last_state(tmp_path / "uninterrupted")


@pytest.mark.parametrize(("saver", "loader"), [((3, 2), (2, 3)), ((2, 0), (3, 1)), ((3, 3), (1, 0))], ids=str)
def test_muon_resumes_with_other_world_size_and_stage(rank_pool, tmp_path, saver, loader):
    settings = {"optimizer": "muon", "global_batch": 6, "steps": 3}
    resumed, uninterrupted = runs = tmp_path / "resumed", tmp_path / "uninterrupted"
    rank_pool(saver[0]).run(run_train, uninterrupted, zero_stage=saver[1], **settings)
    rank_pool(saver[0]).run(stop_after_step, 2, resumed, zero_stage=saver[1], **settings)
    rank_pool(loader[0]).run(call_train, resumed, zero_stage=loader[1])
    assert load_metrics(resumed)[-1]["loss"] == pytest.approx(load_metrics(uninterrupted)[-1]["loss"], rel=1e-5)
    actual, expected = ({key: value for key, value in load_last_state(run).items() if "|" in key} for run in runs)
    for name, error in compute_errors(actual, expected).items():
        assert error < (5e-3 if name.endswith("|weight") else 1e-4), name


def find_muon_parameters(stage):
    """Train user-defined groups, with an omitted layer and a frozen norm. Return Muon's parameters and the last lr."""
    model = build_small_model()
    model.model.norm.weight.requires_grad_(False)
    groups = [{"params": model.model.layers[1].parameters()}, {"params": model.lm_head.weight, "muon": True, "lr": 1}]
    config = {"zero_optimization": STAGES[stage], "train_batch_size": 12, "lowrank": {"optimizer": "muon"}}
    engine = ds_lowrank.initialize(model=model, model_parameters=groups, config=config)[0]
    run_step(engine, make_batch(0).numpy())
    return set(gather_momenta(engine)), [group["lr"] for group in engine.basic_optimizer.param_groups][-1]


@pytest.mark.parametrize("stage", "023")
def test_user_groups_are_split_by_role(rank_pool, stage):
    factors = {n for n, _ in build_small_model().named_parameters() if ".1." in n and n.endswith((".a", ".b"))}
    assert rank_pool(2).run(find_muon_parameters, stage) == (factors | {"lm_head.weight"}, 1)


def test_optimizer_flag_overrides_ds_config_with_warning():
    user_config = {"optimizer": {"type": "SGD", "params": {"lr": 0.1, "momentum": 0.5}}}
    config = resolve_user_config(user_config, optimizer="muon").config
    assert (config.get("optimizer.type"), config.get("optimizer.params.momentum")) == ("Muon", None)
    assert any("momentum has no effect" in note for note in config.notes)


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"muon_lr": 0.02}, "AdamW's scale"),
        ({"embedding_lr_factor": "x"}, "above 0"),
        ({"momentum": 1}, "below 1"),
        ({"ns_step": 3}, "ns_step"),
    ],
)
def test_invalid_muon_options_are_rejected(params, cause):
    with pytest.raises(UserError, match=cause):
        resolve_user_config({"optimizer": {"type": "muon", "params": params}})


@pytest.mark.parametrize(
    ("user_config", "settings", "expected"),
    [
        (None, {"global_batch": 8}, "Muon"),
        (None, {"global_batch": 8, "model": "full-tiny", "deepspeed_config": "zero3-lean"}, "Muon"),
        (None, {"global_batch": 7}, "AdamW"),
        (None, {"global_batch": 8, "optimizer": "adamw"}, "AdamW"),
        ({"optimizer": {"type": "auto"}}, {}, "Muon"),
        ({"optimizer": {"params": {"amsgrad": True}}}, {}, "AdamW"),
        ({"optimizer": {"type": "Adam"}}, {}, "Adam"),
    ],
)
def test_default_optimizer_depends_on_tokens_per_step(user_config, settings, expected):
    merged = merge_config(JobConfig.from_values(**{"model": "crnet-tiny", "seq_len": 256} | settings), user_config)
    assert resolve_config(merged, merged.build_model_config(), 1, "cpu").config.get("optimizer.type") == expected


def get_script_default_optimizer():
    engine = ds_lowrank.initialize(model=build_small_model(), config={"train_batch_size": 512})[0]
    return type(engine.basic_optimizer).__name__, engine.basic_optimizer.defaults["weight_decay"]


def test_initialize_defaults_to_adamw(rank_pool):
    assert rank_pool(1).run(get_script_default_optimizer) == ("AdamW", 0.01)


@pytest.mark.parametrize(
    ("initial_batch", "resumed_batch", "state_key"), [(4, 32, "exp_avg"), (32, 4, "momentum_buffer")]
)
def test_resume_retains_default_optimizer_at_other_batch_size(
    rank_pool, tmp_path, initial_batch, resumed_batch, state_key
):
    rank_pool(1).run(run_train, tmp_path, global_batch=initial_batch, steps=1)
    assert "Finished" in rank_pool(1).run(call_train, tmp_path, global_batch=resumed_batch, steps=2)
    assert f"model.layers.1.mlp.up_proj.a|{state_key}" in load_last_state(tmp_path)


@pytest.mark.parametrize(("optimizer", "beta2"), [("muon", 0.95), ("adamw", 0.999)])
def test_default_betas_depend_on_optimizer(optimizer, beta2):
    assert resolve_user_config({}, optimizer=optimizer).config.get("optimizer.params.betas") == [0.9, beta2]
