"""Each setting takes effect or produces a warning, and the defaults depend on the layout."""

import logging

import pytest
import torch

import ds_lowrank
from ds_lowrank.config import ds_config, validation
from ds_lowrank.config.merge import MergedConfig, merge_config
from ds_lowrank.config.resolve import resolve_config
from ds_lowrank.distributed import process_group
from ds_lowrank.errors import UserError
from ds_lowrank.model.counts import get_parameter_shapes, get_parameter_sizes
from ds_lowrank.optim.lr_scheduler import GroupLRScheduler, get_scheduler_factory
from ds_lowrank.planning import zero_model
from ds_lowrank.planning.ledger import Ledger
from ds_lowrank.settings import JobConfig
from ds_lowrank.training.step import run_step
from tests.config.test_ds_config import ALL_AUTO, ZERO, resolve_user_config
from tests.support import make_tiny_config, make_tiny_model, make_token_ids
from tests.training.support import run_train, write_config

pytestmark = pytest.mark.untraced


def make_scheduler(kind, **params):
    return {"scheduler": {"type": kind, "params": params}}


def compute_lrs(resolved):
    """Return the learning rate of each step under the ds_config's scheduler."""
    optimizer = torch.optim.AdamW([torch.zeros(1)], resolved.config.get("optimizer.params.lr"))
    scheduler, lrs = GroupLRScheduler(optimizer, get_scheduler_factory(resolved.config)), []
    for _ in range(resolved.job.steps):
        lrs.append(optimizer.param_groups[0]["lr"])
        scheduler.step()
    return lrs


ONE_CYCLE = make_scheduler("OneCycle", cycle_min_lr=1e-4, cycle_max_lr=1e-3, cycle_first_step_size=4)


@pytest.mark.parametrize("lr", [0.02, 1e-5])
@pytest.mark.parametrize(
    "user_config",
    [
        ONE_CYCLE,
        make_scheduler("WarmupLR", warmup_num_steps=4, warmup_min_lr=1e-4, warmup_max_lr=1e-3),
        make_scheduler("WarmupDecayLR", warmup_num_steps=4, total_num_steps=20),
        make_scheduler("WarmupCosineLR", warmup_num_steps=4, total_num_steps=20),
        make_scheduler("OneCycleLR", max_lr=1e-3, total_steps=20),
        make_scheduler("CyclicLR", base_lr=1e-4, max_lr=1e-3, step_size_up=4),
    ],
    ids=lambda user_config: user_config["scheduler"]["type"],
)
def test_lr_flag_sets_peak_of_every_scheduler(user_config, lr):
    assert max(compute_lrs(resolve_user_config(user_config, lr=lr, steps=20))) == pytest.approx(lr, rel=0.02)


@pytest.mark.parametrize(
    "user_config",
    [
        make_scheduler("WarmupDecayLR", warmup_num_steps=2, total_num_steps=10),
        make_scheduler("WarmupCosineLR", warmup_num_steps=2, total_num_steps=10),
        make_scheduler("OneCycleLR", max_lr=1e-3, total_steps=10, pct_start=0.125),
        make_scheduler("CosineAnnealingLR", T_max=10),
        make_scheduler("PolynomialLR", total_iters=10),
    ],
    ids=lambda user_config: user_config["scheduler"]["type"],
)
def test_scheduler_length_extends_to_steps_and_is_their_default(user_config):
    resolved = resolve_user_config(user_config, steps=40)
    decay = compute_lrs(resolved)[5:]
    assert decay == sorted(set(decay), reverse=True)
    assert decay[15] > 0.3 * decay[0] > 3 * decay[-1]
    assert "is 40 (--steps), not 10" in " ".join(resolved.config.notes)
    assert resolve_user_config(user_config).job.steps == 10


def test_warmup_flag_adds_missing_scheduler_key():
    resolved = resolve_user_config(make_scheduler("WarmupLR", warmup_type="linear"), warmup_steps=4, lr=1, steps=7)
    assert compute_lrs(resolved) == [0, 0, 0.25, 0.5, 0.75, 1, 1]


def test_resume_keeps_stored_peak_lr():
    stored = ONE_CYCLE | {"optimizer": {"params": {"lr": 0.02}}}
    assert max(compute_lrs(resolve_user_config(stored, resumed_batch=8, lr=0.02, steps=9))) == pytest.approx(1e-3)
    assert max(compute_lrs(resolve_user_config(stored, resumed_batch=8, lr=0.03, steps=9))) == pytest.approx(0.03)


LONG_DECAY = make_scheduler("WarmupDecayLR", total_num_steps=99)
OFFLOAD = {"device": "cpu"}
WARNING_CASES = [
    ({"gradient_clipping": 0.5}, {"clip": 2}, "gradient_clipping is 2.0 (--clip), not 0.5"),
    ({"bf16": {"enabled": True}}, {"precision": "fp32"}, "bf16.enabled is False (--precision)"),
    ({"lowrank": {"seq_len": 64}}, {"seq_len": 32}, "lowrank.seq_len is 32 (--seq-len), not 64"),
    ({"gradient_accumulation_steps": 2}, {"global_batch": 32, "micro_batch": 4}, "gradient_accumulation_steps is 8"),
    ({}, {"micro_batch": 8, "resumed_batch": 12}, "The micro-batch is 4, not 8"),
    ({}, {"steps": 10, "warmup_steps": 50}, "within its 50 steps of warm-up"),
    (ONE_CYCLE, {"warmup_steps": 5}, "--warmup-steps has no effect: the ds_config's OneCycle"),
    (ONE_CYCLE | {"optimizer": {"params": {"lr": 0.5}}}, {}, "0.5 (ds_config) has no effect: scheduler.params.cycle_m"),
    (ONE_CYCLE | {"optimizer": {"params": {"betas": [0.5, 0.9]}}}, {}, "overrides optimizer.params.betas"),
    (LONG_DECAY | {"optimizer": {"params": {"lr": 0.5}}}, {}, "the default of"),
    (LONG_DECAY, {"steps": 9}, "ends at step 9 (--steps) in mid-decay"),
    ({"optimizer": {"type": "AdamW", "params": {"adam_w_mode": False}}}, {}, "adam_w_mode has no effect"),
    ({"optimizer": {"params": {"torch_adam": False}}}, {"precision": "bf16-lean", "zero_stage": 1}, "torch_adam has"),
    ({"optimizer": {"params": {"fp32_optimizer_states": False}}}, {}, "fp32_optimizer_states has no effect"),
    ({}, {"recompute": "none", "checkpoints": 1}, "--checkpoints has no effect: --recompute is none"),
    ({"tensorboard": {"output_path": "logs"}}, {}, "tensorboard has no effect"),
    ({"bf16": {"bf16_optimizer_states": False}}, {}, "bf16 has no effect"),
    ({"fp16": {"enabled": True, "loss_scale": 8, "hysteresis": 3}}, {}, "fp16.hysteresis has no effect"),
    ({ZERO: {"stage": 2, "offload_optimizer": {"pin_memory": True}}}, {}, 'no effect without "device"'),
    ({ZERO: {"stage": 2, "offload_optimizer": OFFLOAD | {"fast_init": True}}}, {}, "fast_init has no effect"),
    ({ZERO: {"stage": 2, "sub_group_size": 100}}, {}, "sub_group_size has no effect at stage 2"),
    ({ZERO: {"stage": 2, "allgather_bucket_size": 100}}, {}, "allgather_bucket_size has no effect"),
    ({"pipeline": {"stages": 2}}, {}, "pipeline has no effect"),
    ({"aio": {"block_size": 4096}}, {}, "aio has no effect"),
    ({"checkpoint": {"load_universal": True}}, {}, "checkpoint has no effect: `train` writes its own"),
    ({"wall_clock_breakdown": True}, {}, "goes to logs/"),
    ({}, {"eval_every": 7}, "--eval-every has no effect: there is no --eval-data"),
    ({}, {"precision": "bf16-lean", "zero_stage": 3, "global_batch": 512}, "sums 64 micro-batches' gradients in bf16"),
]


@pytest.mark.parametrize(("user_config", "flags", "note"), WARNING_CASES, ids=[note for *_, note in WARNING_CASES])
def test_overridden_or_ignored_setting_produces_warning(user_config, flags, note):
    assert note in " ".join(resolve_user_config(user_config, **flags).with_train_notes().config.notes)


def test_train_prints_warnings_for_ignored_settings(rank_pool, tmp_path):
    path = write_config(tmp_path, checkpoint={"tag_validation": "Fail"}, wall_clock_breakdown=True)
    output = rank_pool(1).run(run_train, tmp_path / "run", dry_run=True, deepspeed_config=path, eval_every=7)
    for expected in ("checkpoint has no effect", "wall_clock_breakdown goes to logs/", "--eval-every has no effect"):
        assert output.count(expected) == 1
    output = rank_pool(1).run(run_train, tmp_path / "run", dry_run=True, eval_every=7, eval_data="demo-validation")
    assert "no effect" not in output


def test_full_rank_model_warns_about_lr_factor():
    resolved = resolve_config(merge_config(JobConfig(lr_factor=0.5)), make_tiny_config(projection="full"), 1, "cpu")
    assert resolved.config.notes == ("--lr-factor has no effect: a full-rank model has no A and B.",)


@pytest.mark.parametrize("flags", [{}, {"zero_stage": 0}, {"zero_stage": 3, "lr": 0.1, "precision": "bf16"}], ids=str)
def test_flags_without_file_produce_no_warning(flags):
    assert resolve_user_config(**flags).config.notes == ()


@pytest.mark.parametrize(("world_size", "device"), [(1, "cpu"), (8, "cuda")])
@pytest.mark.parametrize("user_config", [None, ALL_AUTO, ONE_CYCLE], ids=["default", "auto", "cycle"])
def test_resolve_config_is_idempotent(user_config, world_size, device):
    first = resolve_user_config(user_config, world_size, device, lr=0.01, global_batch=1024)
    stored = MergedConfig(first.job, first.replace_notes([]).config, resumed_batch=1024)
    second = resolve_config(stored, first.model, world_size, device)
    assert (second.config.values, second.config.notes) == (first.config.values, ())


@pytest.mark.parametrize(("block", "package"), [("tensorboard", "tensorboard"), ("comet", "comet_ml")])
def test_monitor_without_package_is_rejected(monkeypatch, block, package):
    monkeypatch.setattr(validation, "find_spec", lambda _name: None)
    with pytest.raises(UserError, match=f"pip install {package}"):
        resolve_user_config({block: {"enabled": True}})


def collect_initialize_warnings():
    model, notes, handler = make_tiny_model(), [], logging.Handler()
    handler.emit = lambda record: notes.append(record.getMessage())
    logging.getLogger("ds_lowrank").addHandler(handler)
    config = {"optimizer": {"type": "SGD"}, "lowrank": {"model": "cola-1b", "lr_factor": 0.5, "warmup_steps": 3}}
    ds_lowrank.initialize(model=model, optimizer=torch.optim.Adam(model.parameters()), config=config)
    logging.getLogger("ds_lowrank").removeHandler(handler)
    return " ".join(notes)


def test_initialize_warns_about_overridden_settings(rank_pool):
    notes = rank_pool(1).run(collect_initialize_warnings)
    for text in ("have no effect: model.", "optimizer has no effect", "--lr-factor has no", "--warmup-steps has no"):
        assert text in notes


def resolve_gpu_config(world_size=8, **flags):
    merged = merge_config(JobConfig.from_values(**{"model": "crnet-1b"} | flags))
    return resolve_config(merged, merged.build_model_config(), world_size, "cuda")


def test_multi_gpu_defaults_overlap_large_reductions():
    resolved = resolve_gpu_config()
    assert resolved.zero_config.overlap
    assert sum(get_parameter_sizes(resolved.model).values()) / resolved.zero_config.bucket_size < 17
    assert not resolve_gpu_config(world_size=1).zero_config.overlap
    assert resolved.config.get("timers.throughput.synchronized") is False


def count_unprefetched_elements():
    """Return for each layer the elements that were neither gathered nor in flight when its forward began."""
    model, missing = make_tiny_model(num_hidden_layers=5), {}
    engine = ds_lowrank.initialize(model=model, config={ZERO: {"stage": 3}, "train_batch_size": 4})[0]
    for index, layer in enumerate(model.model.layers):

        def count_missing(layer, _inputs, index=index):
            missing[index] = sum(p.ds_numel for p in layer.parameters() if p.ds_status.name == "NOT_AVAILABLE")

        layer.register_forward_pre_hook(count_missing, prepend=True)
    for _ in range(3):
        run_step(engine, make_token_ids().numpy())
    return list(missing.values())


def test_zero3_fully_prefetches_each_low_rank_layer(rank_pool):
    assert rank_pool(2).run(count_unprefetched_elements)[1:] == [0] * 4


@pytest.mark.parametrize(("capability", "precision"), [(9, "bf16"), (8, "bf16"), (7, "fp16"), (6, "fp32")])
def test_auto_precision_avoids_emulated_bf16(monkeypatch, capability, precision):
    monkeypatch.setattr(ds_config, "get_compute_capability", lambda: capability)
    for user_config in (None, ALL_AUTO):
        assert resolve_user_config(user_config, device="cuda").zero_config.precision == precision
    notes = resolve_user_config(device="cuda", precision="bf16").config.notes
    assert any("emulates" in note for note in notes) == (capability < 8)


def measure_pinned_sizes(name):
    """Return the byte sizes of the buffers that DeepSpeed pins, and of those that the plan predicts."""
    accelerator, pinned, predicted = process_group.load_deepspeed().get_accelerator(), [], []
    merged = merge_config(JobConfig(deepspeed_config=name, precision="bf16", micro_batch=2, global_batch=4))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(accelerator, "pin_memory", lambda tensor, **_: pinned.append(tensor.nbytes) or tensor)
        patch.setattr(zero_model, "get_pinned_bytes", lambda size: predicted.append(size) or 0)
        resolved = resolve_config(merged, make_tiny_config(), 1, "cuda")
        engine = ds_lowrank.initialize(model=make_tiny_model(), config=resolved.config.values)[0]
        run_step(engine, make_token_ids().numpy())
        shapes = get_parameter_shapes(resolved.model)
        zero_model.create_stage_model(resolved.zero_config, shapes, Ledger(), Ledger()).allocate_states([])
    return pinned, predicted


@pytest.mark.parametrize("name", ["zero2-offload", "zero3-offload"])
def test_plan_predicts_each_pinned_buffer(rank_pool, name):
    pinned, predicted = rank_pool(1).run(measure_pinned_sizes, name)
    assert sorted(predicted) == pytest.approx(sorted(pinned), abs=4)  # DeepSpeed pads a group to even length


def test_pinned_buffer_rounds_up_to_power_of_two():
    zero_config = resolve_gpu_config(world_size=1, deepspeed_config="zero2-offload").zero_config
    shapes, host = {"lm_head.weight": torch.Size([60, 10])}, Ledger()
    zero_model.create_stage_model(zero_config, shapes, Ledger(), host).allocate_states([])
    # The master weights and their gradient, two staging buffers in bf16, and Adam's moments, which are not pinned.
    assert host.peak == 2 * 4096 + 2 * 2048 + 8 * 600
