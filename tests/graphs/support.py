"""Engines with and without graphs, side by side. These functions run inside ranks, on a CPU or a GPU."""

import copy

import torch

import ds_lowrank
from ds_lowrank.distributed import process_group
from tests.support import assert_within, make_tiny_model, make_token_ids
from tests.training.support import get_master_weights

GLOBAL_BATCH = 8


def start_engine(model, graphs, stage=1, accumulation=2, lr=0.3, config=None, **settings):
    """SGD without clipping, so that an update is proportional to the gradient."""
    ds_config = {
        "zero_optimization": {"stage": stage},
        "train_batch_size": GLOBAL_BATCH,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": 0,
        "steps_per_print": 10**6,
        "optimizer": {"type": "SGD", "params": {"lr": lr}},
        "lowrank": {"cuda_graphs": graphs, "compile": False} | settings,
    }
    return ds_lowrank.initialize(model=copy.deepcopy(model), config=ds_config | (config or {}))[0]


def make_batch(engine, seed, seq_len=16):
    ids = make_token_ids(engine.train_micro_batch_size_per_gpu(), seq_len, seed * 8 + process_group.get_rank())
    return ids.to(engine.device)


def compute_loss(engine, ids, **keywords):
    return engine(input_ids=ids, labels=ids, **keywords).loss


def run_micro_batch(engine, seed):
    engine.backward(loss := compute_loss(engine, make_batch(engine, seed)))
    engine.step()
    return loss.item()


def assert_same_updates(model, run, bound=1e-3, reference=None, **options):
    """Assert that `run(engine)` makes the same update with and without graphs. Return the engine with graphs.

    `reference` overrides `options` for the engine without graphs.
    """
    updates = []
    for graphs, overrides in ((False, reference or {}), (True, {})):
        engine = start_engine(model, graphs, **options | overrides)
        before = get_master_weights(engine)
        run(engine)
        updates.append({name: weight - before[name] for name, weight in get_master_weights(engine).items()})
    assert any(update.any() for update in updates[0].values())
    assert_within(updates[1], updates[0], bound)
    return engine


def get_gradient_shards(engine):
    """Return this rank's shard of the reduced gradient, by parameter group."""
    groups = engine.optimizer.averaged_gradients.items()
    return {f"group {index}": torch.cat([shard.flatten() for shard in shards]) for index, shards in groups}


def check_drifting_betas(fields, stage, bound, reference_mode="lowrank", steps=100):
    """Compare every step's losses and gradients, while β decreases until the captured schedule becomes unsafe."""
    model = make_tiny_model(**fields)
    graphed = start_engine(model, True, stage, lr=0.1)
    eager = start_engine(model, False, stage, lr=0.1, recompute=reference_mode)
    accumulation, refresh_counts = graphed.gradient_accumulation_steps(), set()
    generator = torch.Generator().manual_seed(0)
    start = torch.empty_like(model.get_betas()).uniform_(0.7, 1, generator=generator)
    end = torch.empty_like(start).uniform_(0, 0.1, generator=generator)
    for step in range(steps):
        losses, gradients = [], []
        for engine in (graphed, eager):
            engine.module.set_betas(start.lerp(end, step / (steps - 1)))
            for index in range(accumulation):
                engine.backward(loss := compute_loss(engine, make_batch(engine, step * accumulation + index)))
                losses.append(loss.item())
                if engine.is_gradient_accumulation_boundary():
                    gradients.append(get_gradient_shards(engine))
                engine.step()
            assert not engine.step_report["skipped"]
        torch.testing.assert_close(losses[:accumulation], losses[accumulation:], rtol=bound / 10, atol=0)
        assert_within(*gradients, bound)
        refresh_counts.add(graphed.step_report["refreshes"])
    assert graphed.graphs.replay_count == steps * accumulation
    assert 1 < graphed.graphs.capture_count < steps / 4
    assert len(refresh_counts) > 1
