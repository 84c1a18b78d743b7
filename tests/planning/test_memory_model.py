import pytest

from ds_lowrank import LowRankForCausalLM
from ds_lowrank.config.merge import merge_config
from ds_lowrank.config.resolve import resolve_config
from ds_lowrank.planning.memory_model import Workload, compare_memory, estimate_min_bytes, predict_memory, simulate_step
from ds_lowrank.planning.memory_requirements import add_memory_overhead
from ds_lowrank.settings import JobConfig
from ds_lowrank.tuning.hf_baselines import trace_hf_baseline
from tests.planning.support import measure_and_predict

GIB = 2**30


def create_workload(user_config=None, world_size=1, device="cuda", **settings):
    merged = merge_config(JobConfig.from_values(**settings), user_config)
    return Workload.from_config(resolve_config(merged, merged.build_model_config(), world_size, device))


def predict_hf_baseline(variant, workload):
    model, _, batch_size, seq_len, zero_config, _ = workload
    segments = trace_hf_baseline(variant, model, batch_size, seq_len, zero_config)
    return simulate_step(segments, model.to_full_rank(), zero_config)


SHAPE_FIELDS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_key_value_heads", "vocab_size", "rank")
BATCH_SETTINGS = ("seq_len", "micro_batch", "global_batch", "tile_tokens", "checkpoints")
# The world size; "model ds_config precision recompute optimizer"; SHAPE_FIELDS; tied embeddings; BATCH_SETTINGS.
JOBS = [
    (1, "crnet-tiny zero3-offload bf16 lowrank adamw", (64, 128, 6, 2, 1000, 8), True, (256, 4, 4, 128, 0)),
    (1, "crnet-olmo-tiny zero0 fp32 lowrank muon", (96, 192, 7, 4, 320, 24), False, (64, 4, 4, 4096, 1)),
    (2, "crnet-tiny zero2 fp32 lowrank adamw", (64, 192, 5, 4, 1000, 16), False, (64, 2, 8, 128, 0)),
    (1, "cola-olmo-tiny zero1 autocast lowrank adamw", (64, 256, 4, 2, 320, 16), False, (64, 4, 4, 128, 0)),
    (2, "cola-tiny zero3 bf16 lowrank muon", (96, 192, 4, 4, 320, 12), True, (64, 2, 4, 4096, 1)),
    (1, "cola-olmo-tiny zero1 autocast checkpoint adamw", (128, 512, 6, 2, 1000, 16), True, (256, 6, 6, 4096, 1)),
    (1, "cola-olmo-tiny zero3 autocast checkpoint muon", (128, 256, 3, 2, 4000, 32), False, (32, 2, 2, 4096, 1)),
    (2, "full-tiny zero3-lean bf16-lean checkpoint muon", (64, 128, 7, 2, 1000, 8), True, (64, 1, 2, 128, 0)),
    (1, "full-olmo-tiny zero2-offload autocast checkpoint muon", (192, 768, 7, 2, 4000, 48), True, (32, 2, 2, 4096, 1)),
    (1, "crnet-tiny zero2 bf16 checkpoint adamw", (64, 192, 2, 2, 1000, 8), True, (256, 6, 6, 128, 0)),
    (2, "full-olmo-tiny zero3 autocast none muon", (64, 256, 9, 4, 320, 16), False, (32, 2, 8, 128, 0)),
    (2, "cola-tiny zero2 fp32 none adamw", (192, 576, 2, 2, 320, 48), True, (32, 4, 16, 4096, 0)),
]


@pytest.mark.parametrize(("world_size", "names", "shape", "tied", "batch"), JOBS, ids=[job[1] for job in JOBS])
def test_predicted_peak_matches_measurement(rank_pool, world_size, names, shape, tied, batch):
    job = dict(zip(("model", "deepspeed_config", "precision", "recompute", "optimizer"), names.split(), strict=True))
    job |= dict(zip(BATCH_SETTINGS, batch, strict=True))
    job["set"] = [f"{name}={value}" for name, value in zip(SHAPE_FIELDS, shape, strict=True)]
    job["set"].append(f"tie_word_embeddings={str(tied).lower()}")
    peak, _, predicted = rank_pool(world_size).run(measure_and_predict, job)
    assert predicted.peak_bytes == pytest.approx(peak, rel=0.05)
    assert sum(predicted.items.values()) == predicted.peak_bytes
    job = create_workload(None, world_size, "cpu", **job)
    assert estimate_min_bytes(job) <= peak <= add_memory_overhead(predicted.peak_bytes, job.zero_config)


@pytest.mark.parametrize("mode", ["none", "checkpoint", "lowrank"])
@pytest.mark.parametrize("model", ["crnet-tiny", "cola-olmo-tiny"])
def test_traced_activations_match_measurement(rank_pool, model, mode):
    job = {"model": model, "recompute": mode, "micro_batch": 3, "tile_tokens": 256}
    job["set"] = ["num_hidden_layers=7", "rank=[8,8,32,32,32,16,8]"]
    _, activations, predicted = rank_pool(1).run(measure_and_predict, job)
    assert predicted.activation_bytes == pytest.approx(activations, rel=0.05)


def test_1b_models_reach_activation_targets():
    crnet = compare_memory(create_workload(model="crnet-1b", micro_batch=64))
    assert crnet.ours.activation_bytes <= min(5.2 * GIB, crnet.checkpoint.activation_bytes / 2.5)
    offloaded = predict_memory(create_workload(model="crnet-1b", micro_batch=64, offload_codes=True))
    assert offloaded.activation_bytes <= 3.2 * GIB
    assert predict_memory(create_workload(model="cola-1b", micro_batch=64)).activation_bytes <= 4.2 * GIB


@pytest.mark.parametrize(("batch_size", "offload"), [(16, False), (64, True)])
def test_1b_model_needs_half_the_memory_of_transformers(batch_size, offload):
    job = create_workload(model="crnet-1b", micro_batch=batch_size, offload_codes=offload)
    assert predict_memory(job).peak_bytes <= predict_hf_baseline("transformers", job).peak_bytes / 2


@pytest.mark.parametrize(("model", "gibibytes"), [("crnet-7b", 32), ("crnet-13b", 80)])
def test_lean_state_fits_large_models_on_one_gpu(model, gibibytes):
    job = create_workload(model=model, deepspeed_config="zero3-lean", micro_batch=16)
    predicted = predict_memory(job)
    assert predicted.host_bytes == 0
    assert add_memory_overhead(predicted.peak_bytes, job.zero_config) <= gibibytes * GIB


def test_bucket_is_itemized_and_default_scales_with_model():
    large = predict_memory(create_workload({"zero_optimization": {"stage": 2, "reduce_bucket_size": 5e8}}))
    default = predict_memory(create_workload({"zero_optimization": {"stage": 2}}))
    assert large.items["ZeRO buckets"] == 2e9
    assert default.items["ZeRO buckets"] < default.items["weights"]


@pytest.mark.parametrize("stage", range(4))
def test_zero_saves_nothing_on_one_rank(stage):
    jobs = [create_workload(None, size, zero_stage=stage, precision="fp32", optimizer="adamw") for size in (1, 8)]
    single, sharded = map(compare_memory, jobs)
    weight_bytes = 4 * LowRankForCausalLM(jobs[0].model).num_parameters()
    optimizer_bytes = (3 if stage in (1, 2) else 2) * weight_bytes  # two moments, and those stages' master weights
    assert (single.ours.items["weights"], single.ours.items["optimizer"]) == (weight_bytes, optimizer_bytes)
    assert sharded.ours.items["weights"] == pytest.approx(weight_bytes / (8 if stage == 3 else 1), rel=0.01)
    assert sharded.ours.items["optimizer"] == pytest.approx(optimizer_bytes / (8 if stage else 1), rel=0.01)
    assert (sharded.ours.peak_bytes < sharded.unsharded.peak_bytes) == (stage > 0)


def test_full_logits_count_as_loss_and_baseline_tiles_them():
    job = create_workload(set=["vocab_size=32000"], micro_batch=8, device="cpu")
    untiled, tiled = predict_hf_baseline("transformers", job), predict_hf_baseline("transformers-tiled", job)
    logits = 8 * 256 * 32_000 * 4
    assert untiled.items["loss"] > 2 * logits
    assert tiled.items["loss"] < logits / 2
    assert compare_memory(job).full_rank.peak_bytes == pytest.approx(tiled.peak_bytes, rel=0.05)
