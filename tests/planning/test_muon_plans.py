"""Plans with Muon and with bf16-lean."""

import pytest

from ds_lowrank.planning.candidates import summarize_config, to_ds_config
from ds_lowrank.planning.memory_model import Workload, compare_memory
from ds_lowrank.planning.memory_requirements import estimate_required_bytes
from ds_lowrank.planning.search import select_config
from ds_lowrank.planning.step_time import estimate_step_seconds
from tests.planning.support import create_context

GIB = 2**30
LEAN = {"deepspeed_config": "zero3-lean", "optimizer": "muon", "device": "cuda"}
SMALL = {"model": "crnet-60m", "set": ("num_hidden_layers=2",), "seq_len": 64, "global_batch": 1, "device": "cuda"}


@pytest.mark.parametrize(("model", "gibibytes"), [("crnet-7b", 24), ("crnet-13b", 48)])
def test_lean_muon_fits_large_models_on_one_gpu(model, gibibytes):
    resolved_config = create_context(model=model, micro_batch=1, seq_len=2048, **LEAN).resolve_config()
    assert estimate_required_bytes(resolved_config) <= gibibytes * GIB


@pytest.mark.parametrize(("model", "fraction"), [("crnet-1b", 0.6), ("crnet-7b", 0.5)])
def test_lean_muon_peak_is_fraction_of_full_rank(model, fraction):
    resolved_config = create_context(model=model, micro_batch=16, seq_len=256, **LEAN).resolve_config()
    comparison = compare_memory(Workload.from_config(resolved_config))
    assert comparison.ours.peak_bytes <= fraction * comparison.full_rank.peak_bytes


def test_muon_adds_step_time_and_is_written_to_ds_config():
    adamw, muon = (create_context(optimizer=name, **SMALL).resolve_config() for name in ("adamw", "muon"))
    assert estimate_step_seconds(muon, None) > estimate_step_seconds(adamw, None)
    assert to_ds_config(muon)["optimizer"]["type"] == summarize_config(muon)["optimizer"] == "Muon"


def test_lean_state_is_suggested_if_it_avoids_offload():
    settings = {"zero_stage": 2, "recompute": "lowrank", **SMALL}
    context, lean_context = create_context(**settings), create_context(precision="bf16-lean", **settings)
    # The search can disable CUDA graphs, whose pool stays reserved during the optimizer step.
    min_bytes = estimate_required_bytes(lean_context.resolve_config({"cuda_graphs": False}))
    assert min_bytes < estimate_required_bytes(lean_context.resolve_config())
    for budget, is_suggested in ((min_bytes, True), (min_bytes - 1, False)):
        selected, _ = select_config(context, budget)
        assert summarize_config(selected)["offload"]
        assert any("bf16-lean" in note for note in selected.config.notes) == is_suggested
        assert (not summarize_config(select_config(lean_context, budget)[0])["offload"]) == is_suggested
