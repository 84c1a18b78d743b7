"""With emulated CUDA graphs, an engine makes the same updates as without them."""

import logging
from unittest.mock import patch

import pytest
import torch
from deepspeed.utils import safe_get_full_grad

from ds_lowrank.graphs import micro_batch
from ds_lowrank.graphs.emulator import EmulatedRecorder
from ds_lowrank.model import causal_lm
from tests.graphs.support import (
    assert_same_updates,
    check_drifting_betas,
    compute_loss,
    make_batch,
    run_micro_batch,
    start_engine,
)
from tests.support import OperatorRecorder, assert_within, compute_gradients, make_tiny_model
from tests.training.support import (
    SMALL_MODEL,
    assert_same_run,
    get_master_weights,
    load_metrics,
    run_train,
    stop_after_step,
    write_config,
)

pytestmark = pytest.mark.untraced
NARROW = {"hidden_size": 32, "intermediate_size": 48, "rank": 8, "num_hidden_layers": 3}


def make_model(**fields):
    return make_tiny_model((0.05, 0.9), **NARROW | fields)


@pytest.mark.parametrize(("world_size", "stage"), [(1, 2), (2, 1)])
def test_graphs_match_plain_autograd_while_betas_drift(rank_pool, world_size, stage):
    rank_pool(world_size).run(check_drifting_betas, NARROW | {"num_hidden_layers": 4}, stage, 1e-4, "none")


def check_layout(fields, bound=1e-3, **options):
    def run_steps(engine):
        for seed in range(2 * engine.gradient_accumulation_steps()):
            run_micro_batch(engine, seed)

    engine = assert_same_updates(make_model(**fields), run_steps, bound, **options)
    assert (engine.graphs.capture_count, engine.graphs.replay_count) == (1, 2 * engine.gradient_accumulation_steps())


FP32_SUMS = {"data_types": {"grad_accum_dtype": "fp32"}}
OVERLAP = {"zero_optimization": {"stage": 1, "overlap_comm": True, "reduce_bucket_size": 1000}}
BUCKETED = {"zero_optimization": {"stage": 2, "overlap_comm": True, "contiguous_gradients": True}}
LAYOUTS = {
    "stage-0": (1, {}, {"stage": 0}),
    "stage-0-two-ranks": (2, {}, {"stage": 0, "accumulation": 1}),
    "stage-1-overlap": (2, {"tie_word_embeddings": True}, {"config": OVERLAP}),
    "stage-2-no-accumulation": (1, {"family": "olmo", "z_loss": 0.01}, {"stage": 2, "accumulation": 1}),
    "stage-2-bucketed": (1, {"learn_beta": False}, {"config": BUCKETED}),
    "cola": (1, {"projection": "cola", "family": "qwen3", "sliding_window": 8}, {}),
    "full-rank": (1, {"projection": "full", "rank": None}, {}),
    "plain-autograd": (1, {}, {"recompute": "none"}),
    "autocast": (1, {}, {"precision": "autocast", "bound": 0.05}),
    "fp16": (1, {}, {"precision": "fp16", "bound": 0.01, "config": {"fp16": {"loss_scale": 256}}}),
    "bf16-stage-0": (1, {}, {"precision": "bf16", "stage": 0, "bound": 0.05}),
    "bf16-fp32-sums": (1, {}, {"precision": "bf16", "stage": 2, "accumulation": 4, "config": FP32_SUMS, "bound": 0.05}),
    "bf16-fp32-sums-two-ranks": (2, {}, {"precision": "bf16", "config": FP32_SUMS, "bound": 0.05}),
}


@pytest.mark.parametrize(("world_size", "fields", "options"), LAYOUTS.values(), ids=LAYOUTS)
def test_graphs_match_eager_update(rank_pool, world_size, fields, options):
    rank_pool(world_size).run(check_layout, fields, **options)


def check_against_plain_autograd():
    model = make_model()
    engine = start_engine(model, True, accumulation=1)
    for seed in range(2):
        ids = make_batch(engine, seed)
        model.load_state_dict(engine.module.state_dict())
        engine.backward(3 * compute_loss(engine, ids, attention_mask=torch.ones_like(ids)))
        actual = {name: safe_get_full_grad(parameter) / 3 for name, parameter in engine.module.named_parameters()}
        assert_within(actual, compute_gradients(model, "none", ids)[1], 1e-4)
        engine.step()
    assert engine.graphs.replay_count == 2


def test_replayed_gradients_match_plain_autograd(rank_pool):
    rank_pool(1).run(check_against_plain_autograd)


def run_two_forwards(engine, ids):
    engine.backward(compute_loss(engine, ids) + compute_loss(engine, ids.flip(1)))


def run_backwards_in_reverse(engine, ids):
    for loss in reversed([compute_loss(engine, ids), compute_loss(engine, ids.flip(1))]):
        engine.backward(loss)


def run_other_shape(engine, ids):
    engine.backward(compute_loss(engine, ids[:, :9]))


def run_padded(engine, ids):
    engine.backward(compute_loss(engine, ids, attention_mask=(torch.arange(16, device=ids.device) > 2).expand_as(ids)))


def run_hidden_states(engine, ids):
    engine.backward(engine(ids, output_hidden_states=True).hidden_states[-1][..., 0].mean())


def run_with_penalty(engine, ids):
    engine.backward(compute_loss(engine, ids) + engine.module.lm_head.weight.square().sum())


def run_with_parameter_hook(engine, ids):
    with engine.module.lm_head.weight.register_hook(torch.zeros_like):
        engine.backward(compute_loss(engine, ids))


def run_with_module_hook(engine, ids):
    with engine.module.model.norm.register_forward_hook(lambda _module, _inputs, output: 2 * output):
        engine.backward(compute_loss(engine, ids))


def run_with_other_rope(engine, ids):
    with patch.dict(engine.module.config.rope_parameters, rope_theta=2.0):
        engine.backward(compute_loss(engine, ids))


def run_after_evaluation(engine, ids):
    with torch.no_grad():
        compute_loss(engine, ids.flip(1))
    engine.backward(compute_loss(engine, ids))


def run_after_zero_grad(engine, ids):
    engine.zero_grad()
    engine.backward(compute_loss(engine, ids))


def run_tensor_backward(engine, ids):
    compute_loss(engine, ids).backward()


def run_documents(engine, ids):
    lengths = [[1 + int(first) % 15, 15 - int(first) % 15] for first in ids[:, 0]]
    engine.backward(compute_loss(engine, ids, document_lengths=lengths))


def check_mixed_calls(run_special, stage, accumulation):
    """`run_special` is the last micro-batch of one step and the first of the next."""

    def run_steps(engine):
        for seed in range(4 * accumulation):
            if seed in (2 * accumulation - 1, 2 * accumulation):
                run_special(engine, make_batch(engine, seed))
                engine.step()
            else:
                run_micro_batch(engine, seed)

    options = {"stage": stage, "accumulation": accumulation, "reference": {"recompute": "none"}}
    assert assert_same_updates(make_model(), run_steps, **options).graphs.replay_count


MIXED_CALLS = [
    *[(call, 2, 2) for call in (run_two_forwards, run_other_shape, run_hidden_states, run_with_penalty)],
    *[(call, 1, 2) for call in (run_padded, run_with_parameter_hook, run_after_evaluation, run_tensor_backward)],
    *[(call, 0, 2) for call in (run_backwards_in_reverse, run_after_zero_grad, run_with_module_hook)],
    *[(call, 2, 1) for call in (run_two_forwards, run_with_penalty, run_tensor_backward, run_documents)],
    (run_backwards_in_reverse, 0, 1),
    (run_after_zero_grad, 2, 2),
    (run_with_other_rope, 2, 1),
]


@pytest.mark.parametrize(("run_special", "stage", "accumulation"), MIXED_CALLS)
def test_replayed_and_eager_calls_mix_in_one_step(rank_pool, run_special, stage, accumulation):
    rank_pool(1).run(check_mixed_calls, run_special, stage, accumulation)


def check_changing_shapes():
    engine = start_engine(make_model(), True, accumulation=1)
    for seed in range(30):
        engine.backward(compute_loss(engine, make_batch(engine, seed, seq_len=8 + seed // 3 % 2)))
        engine.step()
    assert engine.graphs.capture_count == 2


def test_changing_shapes_stop_captures(rank_pool):
    rank_pool(1).run(check_changing_shapes)


def count_operators(layer_count):
    engine = start_engine(make_model(num_hidden_layers=layer_count), True, stage=2, accumulation=4)
    run_micro_batch(engine, 0)
    ids = make_batch(engine, 0)
    with OperatorRecorder() as recorder:
        engine.backward(compute_loss(engine, ids))
        engine.step()
    for seed in (1, 2):  # an unfinished step would leave its allocation log open for later tests
        run_micro_batch(engine, seed)
    assert engine.graphs.replay_count == 4
    return len(recorder.names)


def test_replay_issues_few_operators_at_any_depth(rank_pool):
    assert rank_pool(1).run(count_operators, 2) == rank_pool(1).run(count_operators, 12) <= 30


def freeze_input(name):
    """Make the capture read a copy of the input `name`, as with a stale address."""

    def initialize(trace, model, keywords, receive, original=micro_batch._Trace.__init__):
        original(trace, model, keywords | {name: keywords[name].clone()}, receive)

    return patch.object(micro_batch._Trace, "__init__", initialize)


def drop_backward_graph():
    def capture_graph(recorder, function, original=EmulatedRecorder.capture_graph):
        replay = original(recorder, function)
        return replay if function.__class__.__name__ == "method" else lambda: None

    return patch.object(EmulatedRecorder, "capture_graph", capture_graph)


def inject_device_read():
    def read_and_shift(labels, original=causal_lm.shift_labels):
        labels.tolist()
        return original(labels)

    return patch.object(causal_lm, "shift_labels", read_and_shift)


def check_fallback(inject_error, arguments, cause):
    with inject_error(*arguments), patch.object(logging.Logger, "warning") as warn:
        engine = assert_same_updates(make_model(), lambda engine: [run_micro_batch(engine, seed) for seed in range(4)])
    (message,) = [call.args[0] for call in warn.call_args_list if "CUDA graphs do not work" in call.args[0]]
    assert cause in message
    assert engine.graphs.replay_count == 0


@pytest.mark.parametrize(
    ("inject_error", "arguments", "cause"),
    [
        (freeze_input, ["input_ids"], "replayed"),
        (drop_backward_graph, [], "gradient"),
        (inject_device_read, [], "tolist"),
    ],
)
def test_defective_graphs_fall_back_with_one_warning(rank_pool, inject_error, arguments, cause):
    rank_pool(1).run(check_fallback, inject_error, arguments, cause)


def check_invalid_backward():
    engine = start_engine(make_model(), True, stage=0)
    engine.backward(loss := compute_loss(engine, make_batch(engine, 0)))
    with pytest.raises(RuntimeError, match="second backward"):
        engine.backward(loss)
    loss = compute_loss(engine, make_batch(engine, 1))
    engine.module.set_betas(engine.module.get_betas() / 2)
    with pytest.raises(RuntimeError, match="modified between forward and backward"):
        engine.backward(loss)
    for _ in range(2):  # ends the step, and with it the allocation log
        engine.step()


def test_invalid_backward_raises(rank_pool):
    rank_pool(1).run(check_invalid_backward)


def check_cheaper_schedule():
    engine = start_engine(make_tiny_model(0.01, **NARROW | {"num_hidden_layers": 6}), True, accumulation=1, lr=0)
    run_micro_batch(engine, 0)
    engine.module.set_betas(torch.ones(5, 7))
    refresh_counts = []
    for engine.global_steps in (99, 100):
        run_micro_batch(engine, 0)
        refresh_counts.append(engine.step_report["refreshes"])
    assert refresh_counts[0] > refresh_counts[1] == 0


def test_expensive_schedule_is_replaced(rank_pool):
    rank_pool(1).run(check_cheaper_schedule)


def check_deepspeed_checkpoint(directory):
    model = make_model(num_hidden_layers=5)
    engines = [start_engine(model, True, accumulation=1) for _ in range(2)]
    run_micro_batch(engines[0], 0)
    engines[0].module.set_betas(engines[0].module.get_betas() + 0.3)
    engines[0].save_checkpoint(directory)
    engines[1].load_checkpoint(directory)
    for engine in engines:
        run_micro_batch(engine, 1)
    assert engines[0].graphs.schedule == engines[1].graphs.schedule
    torch.testing.assert_close(*map(get_master_weights, engines), rtol=0, atol=0)


def test_deepspeed_checkpoint_resumes_exactly(rank_pool, tmp_path):
    rank_pool(1).run(check_deepspeed_checkpoint, tmp_path)


@pytest.mark.parametrize(("world_size", "masked"), [(1, True), (2, False)])
def test_train_resumes_exactly_with_stored_schedule(rank_pool, tmp_path, world_size, masked):
    settings = {"cuda_graphs": True, "zero_stage": 1, "micro_batch": 1, "steps": 12, "lr": 0.03}
    settings |= {"set": (*SMALL_MODEL, "num_hidden_layers=6", "beta_init=0.3"), "mask_documents": masked}
    pool = rank_pool(world_size)
    pool.run(run_train, tmp_path / "uninterrupted", **settings)
    pool.run(stop_after_step, 7, tmp_path / "resumed", **settings)
    assert "Finished" in str(pool.run(run_train, tmp_path / "resumed", **settings))
    assert_same_run(tmp_path / "resumed", tmp_path / "uninterrupted")
    assert load_metrics(tmp_path / "resumed")[-1]["graph_captures"] >= 1


def test_unsupported_layout_names_setting(rank_pool, tmp_path):
    config = write_config(tmp_path, zero_optimization={"stage": 3})
    output = rank_pool(1).run(run_train, tmp_path / "run", cuda_graphs=True, deepspeed_config=config, steps=1)
    assert "--cuda-graphs has no effect: ZeRO stage 3" in output
    assert load_metrics(tmp_path / "run")[0]["graph_captures"] is None
