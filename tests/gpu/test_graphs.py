"""The checks of tests/graphs/, on real CUDA graphs."""

import pytest
import torch

from tests.graphs import test_graphed_engine as checks
from tests.graphs.support import check_drifting_betas
from tests.ranks import RankPool
from tests.training.test_hf_trainer import check_sgd_step

pytestmark = [pytest.mark.gpu, pytest.mark.untraced]
SINGLE_RANK_LAYOUTS = {name: layout[1:] for name, layout in checks.LAYOUTS.items() if layout[0] == 1}


def test_graphs_match_eager_while_betas_drift(rank_pool):
    rank_pool(1, "cuda").run(check_drifting_betas, checks.NARROW | {"num_hidden_layers": 4}, 2, 1e-4)


@pytest.mark.parametrize(("fields", "options"), SINGLE_RANK_LAYOUTS.values(), ids=SINGLE_RANK_LAYOUTS)
def test_graphs_match_eager_update(rank_pool, fields, options):
    rank_pool(1, "cuda").run(checks.check_layout, fields, **options)


@pytest.mark.parametrize(("run_special", "stage", "accumulation"), checks.MIXED_CALLS)
def test_replayed_and_eager_calls_mix_in_one_step(rank_pool, run_special, stage, accumulation):
    rank_pool(1, "cuda").run(checks.check_mixed_calls, run_special, stage, accumulation)


def check_recovery(*arguments):
    """A failed capture must leave the process able to draw random numbers and to capture again."""
    checks.check_fallback(*arguments)
    assert torch.rand(4, device="cuda").isfinite().all()
    checks.check_layout({})


@pytest.mark.parametrize(
    ("inject_error", "arguments", "cause"),
    [(checks.freeze_input, ["input_ids"], "replayed"), (checks.inject_device_read, [], "CUDA")],
)
def test_defective_graphs_fall_back_with_one_warning(rank_pool, inject_error, arguments, cause):
    rank_pool(1, "cuda").run(check_recovery, inject_error, arguments, cause)


def test_trainer_replays_graphs(tmp_path):
    pool = RankPool(1, "cuda")  # a new process, because the Trainer changes global state
    try:
        assert pool.run(check_sgd_step, str(tmp_path), 2, lowrank_trainer=True, graphs=True)["peak_bytes"] > 0
    finally:
        pool.close()
