"""The metrics of `engine.step_report`."""

import json

import pytest

import ds_lowrank
from ds_lowrank.training import step_metrics
from ds_lowrank.training.step import run_step
from tests.support import make_tiny_model, make_token_ids
from tests.training.support import load_metrics, run_train

pytestmark = pytest.mark.untraced
PEAK_FLOPS = 1e12


def run_reported_step():
    model = make_tiny_model()
    weight_count = sum(weight.numel() for name, weight in model.named_parameters() if "embed" not in name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(step_metrics, "get_peak_flops", lambda *_arguments: PEAK_FLOPS)
        engine = ds_lowrank.initialize(model=model, config={"train_batch_size": 8})[0]
    run_step(engine, make_token_ids(8, 4).numpy())
    return engine.step_report, weight_count


def test_mfu_matches_six_flops_per_weight_and_token(rank_pool):
    report, weight_count = rank_pool(2).run(run_reported_step)
    assert report["mfu"] == pytest.approx(6 * weight_count * report["tokens_per_second"] / (2 * PEAK_FLOPS), rel=0.02)


def test_untraced_run_records_measurements_and_no_prediction(rank_pool, tmp_path):
    assert "Finished" in rank_pool(1).run(run_train, tmp_path, steps=3)
    assert json.loads((tmp_path / "run.json").read_text())["prediction"] == {}
    memory = load_metrics(tmp_path)[-1]["memory"]
    assert memory["how"]["peak_bytes"] == "measured at step 2"
    assert [name for name in memory if name.endswith("peak_bytes")] == ["peak_bytes"]
