"""The tables that compare optimizers and methods: python -m benchmarks.recipes TABLE TRAIN VALIDATION DIRECTORY

TRAIN and VALIDATION are English text as .jsonl.gz. The second kind of text is this Python's standard library. A table
takes one core. DIRECTORY caches each result, so repeating the command resumes it.
"""

import statistics
import sys
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import torch

from benchmarks.lab import Lab, Trial

WIDER = Trial(text="python", width=128, rows=32, steps=200)
LONGER = Trial(steps=1000)
# Changes to `Trial()`. MAIN_VARIANTS are repeated with a wider model and with a longer run.
MAIN_VARIANTS = [
    *({"lr": lr} for lr in (8e-3, 3.2e-2)),
    *({"factor_rate": factor} for factor in (0.5, 1)),
    {"embedding_rate": 1},
    {"beta2": 0.95},
    {"embedding_std": 0.2},
]
OTHER_VARIANTS = [
    {"lr": 6.4e-2},
    *({"factor_rate": factor} for factor in (0.125, 2)),
    *({"beta_rate": factor} for factor in (0.25, 4)),
    {"embedding_rate": 16},
    {"momentum": 0.85},
    {"weight_decay": 0.1},
    {"step_size": "spectron", "factor_rate": 2},
    {"step_size": "fan-in"},
    {"svd_start": True},
    {"b_init_scale": 1.0},
    {"beta_init": 0.0},
]
# The comparisons are at a width and length on which nothing was tuned.
MUON = Trial(width=96, steps=600, beta2=0.95)  # the defaults of `train`
ADAMW = Trial(width=96, steps=600, optimizer="adamw", lr=8e-3, embedding_rate=1)
OLMO = {"family": "olmo", "beta2": 0.95, "weight_decay": 0.1, "decay_embeddings": False, "z_loss": 1e-5}


def expand_seeds(trial):
    return [replace(trial, seed=seed) for seed in range(3)]


def with_projection(projection, trial):
    return replace(trial, projection=projection, factor_rate=1)


def match_flops(other, trial):
    return replace(trial, steps=round(trial.steps * other.count_flops() / trial.count_flops()))


def list_tuning_trials(lab):
    yield expand_seeds(Trial())
    yield from ([Trial(**overrides)] for overrides in ({}, *MAIN_VARIANTS, *OTHER_VARIANTS))
    for base in (WIDER, LONGER):
        yield from ([replace(base, **overrides)] for overrides in ({}, *MAIN_VARIANTS))
    yield [lab.tune_lr(WIDER)]


def list_token_trials(lab):
    full = with_projection("full", ADAMW)
    tuned = [lab.tune_lr(replace(full, lr=4e-3))]
    tuned += [lab.tune_lr(replace(full, beta2=0.95, embedding_std=std)) for std in (0.2, 1.0)]
    yield from map(expand_seeds, (tuned[0], min(tuned, key=lab.get_loss)))
    yield from (expand_seeds(replace(MUON, steps=steps)) for steps in (360, 600))
    yield expand_seeds(lab.tune_lr(match_flops(MUON, with_projection("full", MUON))))


def list_lean_trials(_lab):
    return [expand_seeds(Trial(beta2=0.95, precision=name)) for name in ("bf16", "bf16-lean")]


def list_olmo_baselines(lab):
    full = replace(with_projection("full", ADAMW), width=64, steps=300, **OLMO)
    yield from ([lab.tune_lr(replace(full, embedding_std=std))] for std in (0.02, 0.2, 1.0))


def list_olmo_trials(lab, optimizer):
    crnet = replace(optimizer, embedding_std=1.0, **OLMO)
    cola = with_projection("cola", crnet)
    yield expand_seeds(lab.tune_lr(cola))
    for trial in (with_projection("full", crnet), crnet):
        yield expand_seeds(best := lab.tune_lr(trial))
        yield expand_seeds(lab.tune_lr(match_flops(cola, best)))


TABLES = {
    "tuning": list_tuning_trials,
    "tokens": list_token_trials,
    "lean": list_lean_trials,
    "olmo_baseline": list_olmo_baselines,
    "olmo_adamw": partial(list_olmo_trials, optimizer=ADAMW),
    "olmo_muon": partial(list_olmo_trials, optimizer=MUON),
}


def main(table, training, validation, directory):
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    lab, defaults = Lab((training, validation), Path(directory)), asdict(Trial())
    for trials in TABLES[table](lab):
        losses = [lab.get_loss(trial) for trial in trials]
        spread = f"± {statistics.stdev(losses):.3f}" if losses[1:] else ""
        changes = (f"{name}={value}" for name, value in asdict(trials[0]).items() if value != defaults[name])
        print(f"{statistics.fmean(losses):.3f} {spread:7}", *changes, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
