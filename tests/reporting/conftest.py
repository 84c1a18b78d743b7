"""Small records in the form that train, profile and sweep write."""

import json

import pytest

from ds_lowrank.storage import write_record

MIB = 2**20
JOB = {"model": "crnet-tiny", "vocab_size": 320, "seq_len": 64, "micro_batch": 8, "world_size": 1}
JOB |= {"accumulation": 1, "offload": [], "device": "cpu", "precision": "fp32", "zero_stage": 2}


def make_prediction(weights, activations):
    items = {"weights": weights * MIB, "Z": activations * MIB, "gathered layers": 0}
    return {"peak_bytes": (weights + activations) * MIB, "phase": "backward", "items": items, "host_bytes": 0}


def make_step_record(step):
    sizes = {"": 30, "traced_": 31, "checkpoint_": 44, "full_rank_checkpoint_": 50, "unsharded_": 31}
    memory = {f"{prefix}peak_bytes": size * MIB for prefix, size in sizes.items()} | {"reserved_bytes": None}
    memory["how"] = {"peak_bytes": "measured this step" if step <= 2 else "measured at step 2"}
    metrics = {"loss": 5 / step, "tokens_per_second": 900.0, "reconstruction_error": 1e-6, "refreshes": 1}
    return {"step": step, "tokens": 512 * step, "skipped": False, "memory": memory, **metrics}


@pytest.fixture
def make_run(tmp_path):
    def write_run(name="run", steps=6, step_overrides=None, lr=0.003, **overrides):
        """`step_overrides` maps a step to the entries that update its record."""
        record = {
            "model": {"rank": 32},
            "identity": {"seq_len": 64},
            "settings": {"model": "crnet-tiny"},
            "ds_config": {"optimizer.params.lr": {"value": lr, "origin": name}},
            "recompute": "lowrank",
            "world_size": 1,
            "device": "cpu",
        }
        write_record(tmp_path / name / "run.json", "run", 1, record | overrides)
        records = (make_step_record(step) | (step_overrides or {}).get(step, {}) for step in range(1, steps + 1))
        (tmp_path / name / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        return tmp_path / name

    return write_run


@pytest.fixture
def predictions():
    return {"ours": make_prediction(20, 11), "checkpoint": make_prediction(44, 0), "full_rank": make_prediction(50, 0)}


@pytest.fixture
def make_profile(tmp_path):
    def make_row(variant, peak, speed):
        metrics = {"peak_bytes": peak * MIB, "activation_bytes": MIB, "tokens_per_second": speed}
        how = "measured" if speed else "traced by shapes"
        traced = make_prediction(peak - 1, 1)
        return {"variant": variant, "how": how, "gradient_error": None, "traced": traced, **metrics}

    def write_profile(error="out of memory", model="crnet-tiny"):
        failed = make_row("none", 80, None) | {"status": "crashed", "error": error, "traced": None}
        rows = [make_row("lowrank", 20, 1500.0), failed, make_row("transformers", 40, 1000.0)]
        content = {"settings": JOB | {"model": model}, "hardware": "2 cores", "rows": rows}
        write_record(path := tmp_path / "profiles" / "tiny.json", "profile", 1, content)
        return path

    return write_profile


@pytest.fixture
def make_sweep(tmp_path):
    def make_trial(number, status, **metrics):
        return {"number": number, "changes": {"micro_batch": number}, "status": status, "stderr": "log", **metrics}

    def write_sweep(value="x", **overrides):
        trials = [
            make_trial(1, "fits", needed_bytes=20 * MIB, tokens_per_second=100.0, settings=JOB),
            make_trial(2, "fits", needed_bytes=30 * MIB, tokens_per_second=90.0),
            make_trial(3, "fits", needed_bytes=50 * MIB, tokens_per_second=300.0),
            make_trial(4, "timed out", error="over 5 s", tokens_per_second=None) | {"changes": {"axis": value}},
        ]
        best = [
            {"budget_bytes": 10 * MIB, "number": None, "ds_config": None},
            {"budget_bytes": 60 * MIB, "number": 3, "ds_config": "best-60MiB.json"},
        ]
        content = {"hardware": "2 cores", "trials": trials, "best": best, "front": [1, 3]}
        write_record(tmp_path / "search" / "sweep.json", "sweep", 1, content | overrides)
        return tmp_path / "search"

    return write_sweep
