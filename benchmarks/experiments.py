"""Ablations through `train`, under AdamW: python -m benchmarks.experiments TABLE TRAIN VALIDATION DIRECTORY

Each run has one core and its own process. Repeating the command resumes it, and prints the table.
"""

import io
import os
import re
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from unittest.mock import patch

from ds_lowrank.config.resolve import resolve_config
from ds_lowrank.data import DataSpec, prepare_corpus
from ds_lowrank.reporting.comparison import summarize_run
from ds_lowrank.reporting.console import create_console
from ds_lowrank.reporting.formatting import format_bytes, format_millions
from ds_lowrank.reporting.history import History
from ds_lowrank.reporting.inputs import read_inputs
from ds_lowrank.settings import TrainArguments
from ds_lowrank.training.entry import run_training

VOCAB_SIZE = 1024
SHAPE = ("hidden_size=96", "intermediate_size=256", "num_attention_heads=3", "num_hidden_layers=8", "rank=24")
SMALL = {"model": "crnet-tiny", "seq_len": 64, "global_batch": 16, "micro_batch": 16, "steps": 1000, "lr": 3e-3}
SMALL["optimizer"] = "adamw"
DEEP = ("hidden_size=64", "intermediate_size=160", "num_attention_heads=2", "num_hidden_layers=24", "rank=16")


def make_small(*fields, **settings):
    return SMALL | {"set": (*SHAPE, *fields), "deepspeed_config": "zero0", "recompute": "none"} | settings


def make_crnet(*fields, **settings):
    return make_small("beta_init=1", "b_init_scale=0.1", *fields, **{"lr_factor": 0.25} | settings)


def make_deep(mode):
    return make_crnet(*DEEP, "beta_init=0.5", precision="bf16", steps=400, recompute=mode)


TABLES = {
    "ablations": {
        "full rank": make_small(model="full-tiny"),
        "full rank, rate 1.5e-3": make_small(model="full-tiny", lr=1.5e-3),
        "full rank, rate 6e-3": make_small(model="full-tiny", lr=6e-3),
        "CR-Net": make_crnet(seeds=3),
        "rate 6e-3": make_crnet(lr=6e-3),
        "A and B at the whole rate": make_crnet(lr_factor=1),
        "B not scaled down": make_crnet("b_init_scale=1"),
        "β fixed at 1": make_crnet("learn_beta=false"),
        "β from 0.5": make_crnet("beta_init=0.5"),
        "β from 0.5, B not scaled down": make_crnet("beta_init=0.5", "b_init_scale=1"),
        "β from 0": make_crnet("beta_init=0"),
        "β fixed at 0": make_crnet("beta_init=0", "learn_beta=false"),
        "β fixed at 0, B not scaled down": make_crnet("beta_init=0", "learn_beta=false", "b_init_scale=1"),
        "first layer low-rank": make_crnet("full_first_layer=false"),
        "ranks higher in the middle": make_crnet("rank=[16,24,28,32,28,24,16]"),
        "CoLA": make_small(model="cola-tiny"),
        "CoLA, outer SiLU kept": make_small("outer_silu=true", model="cola-tiny"),
    },
    "guard": {mode: make_deep(mode) for mode in ("none", "lowrank", "published")},
    "lean": {
        name: make_crnet(
            "beta_init=0.5", precision=name, deepspeed_config="zero3", recompute="lowrank", lr=1e-3, steps=600
        )
        for name in ("bf16", "bf16-lean")
    },
}


def run_job(settings):
    """Train with `settings`. `train` rejects the mode "published", so the mode is set after validation."""

    def resolve_with_mode(*arguments):
        config = resolve_config(*arguments)
        return replace(config, recompute=replace(config.recompute, mode=mode)) if mode else config

    mode = settings.pop("recompute", None)
    flags = TrainArguments.from_values(**settings, eval_every=10**6, save_every=10**6)
    with patch("ds_lowrank.training.entry.plan_config", resolve_with_mode):
        run_training(flags, create_console(io.StringIO()))


def sanitize_name(name):
    return re.sub(r"[^\w.]+", "-", name)


def build_row(directories):
    """Return a table row, by column name, from `directories`, which hold one run per seed."""
    runs = [(item, History(item.path)) for item in read_inputs(directories)]
    summaries = [summarize_run(*item) for item in runs]
    first, history = summaries[0], runs[0][1]
    betas = [beta for layer in history.last_with_betas.get("betas", []) for beta in layer]

    def format_mean(name, spec):
        values = [item[name] for item in summaries]
        return f"{statistics.fmean(values):{spec}}" + (f" ± {statistics.stdev(values):{spec}}" if values[1:] else "")

    curves = [seed.steps["reconstruction_error"] for _, seed in runs]
    errors = [error for curve in curves for error in curve.high[curve.valid]]
    return {
        "Loss": format_mean("validation_loss", ".3f"),
        "Perplexity": format_mean("validation_perplexity", ".1f"),
        "Parameters": format_millions(first["parameters"]),
        "Non-embedding": format_millions(first["non_embedding_parameters"]),
        "FLOPs per token": format_millions(first["flops_per_token"]),
        # Other work on the machine only ever slows a run.
        "Tokens/s": f"{max(item['tokens_per_second'] for item in summaries):,.0f}",
        "Peak": format_bytes(first["peak_bytes"]),
        "β": f"{min(betas):.2f} to {max(betas):.2f}" if betas else "",
        "Worst reconstruction error": f"{max(errors):.0e}" if any(errors) else "",
        "Skipped": str(sum(item["skipped"] for item in summaries)),
    }


def main(table, training, validation, directory):
    if not (tokens := directory / "tokens").exists():
        prepare_corpus(DataSpec((training,)), tokens, train_tokenizer_size=VOCAB_SIZE)
    data = {"data": str(tokens), "eval_data": validation}
    jobs = {
        name: [
            {key: value for key, value in settings.items() if key != "seeds"}
            | data
            | {"seed": seed, "output": directory / table / f"{sanitize_name(name)}-{seed}"}
            for seed in range(settings.get("seeds", 1))
        ]
        for name, settings in TABLES[table].items()
    }
    os.environ |= {"OMP_NUM_THREADS": "1", "TORCH_CPP_LOG_LEVEL": "ERROR"}
    with ProcessPoolExecutor(mp_context=get_context("spawn"), max_tasks_per_child=1) as pool:
        list(pool.map(run_job, [job for seeds in jobs.values() for job in seeds]))
    rows = {name: build_row([job["output"] for job in seeds]) for name, seeds in jobs.items()}
    print("|", "", *(f"| {column}" for column in next(iter(rows.values()))), "|")
    for name, row in rows.items():
        print("|", " | ".join((name, *row.values())), "|")


if __name__ == "__main__":
    main(*sys.argv[1:4], Path(sys.argv[4]))
