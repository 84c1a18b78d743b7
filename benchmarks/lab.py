"""Trains small models for `benchmarks.recipes`, and caches each result.

The runs are short and many, so they share one process and a plain loop around the package's own model and optimizer.
"""

import copy
import gzip
import json
import math
import sysconfig
import time
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from pathlib import Path

import torch
from tokenizers import ByteLevelBPETokenizer

from ds_lowrank import set_recompute
from ds_lowrank.model import LowRankConfig
from ds_lowrank.model.causal_lm import LowRankForCausalLM
from ds_lowrank.model.counts import count_parameters_and_flops
from ds_lowrank.model.projections import Projection
from ds_lowrank.optim.muon import Muon

VOCAB_SIZE, SEQ_LEN, LAYER_COUNT, VALIDATION_SIZE = 512, 64, 6, 384


@dataclass(frozen=True)
class Trial:
    """One run's settings; the defaults are the tuning baseline. The field names are stored in results.jsonl."""

    projection: str = "crnet"
    family: str = "llama"
    optimizer: str = "muon"
    text: str = "english"
    width: int = 64
    rows: int = 16  # the batch size
    steps: int = 300
    seed: int = 0
    lr: float = 1.6e-2
    # Multipliers of `lr`.
    factor_rate: float = 0.25
    beta_rate: float = 1
    embedding_rate: float = 4
    step_size: str = "adamw"  # or "spectron", "fan-in"
    momentum: float = 0.95
    beta2: float = 0.999
    weight_decay: float = 0.01
    decay_embeddings: bool = True
    z_loss: float = 0
    beta_init: float = 0.5
    b_init_scale: float = 0.1
    svd_start: bool = False
    embedding_std: float = 0.02
    precision: str = "fp32"

    def build_config(self):
        return LowRankConfig(
            projection=self.projection,
            family=self.family,
            vocab_size=VOCAB_SIZE,
            hidden_size=self.width,
            intermediate_size=self.width * (16 if self.family == "olmo" else 11) // 4,
            num_attention_heads=self.width // 32,
            num_hidden_layers=LAYER_COUNT,
            z_loss=self.z_loss,
            embedding_init_std=self.embedding_std,
            beta_init=self.beta_init,
            b_init_scale=self.b_init_scale,
        )

    def count_flops(self):
        flops_per_token = count_parameters_and_flops(self.build_config(), SEQ_LEN)["flops_per_token"]
        return flops_per_token * self.steps * self.rows * SEQ_LEN


class CustomScaleMuon(Muon):
    """Muon with an experimental `rule` for the update scale of the factors A and B."""

    def __init__(self, groups, model, rule, **options):
        super().__init__(groups, **options)
        self.rule = rule
        factored = [module for module in model.modules() if isinstance(module, Projection) and module.rank]
        self.pairs = {factor: (module.a, module.b) for module in factored for factor in (module.a, module.b)}
        self.directions = {factor: torch.randn(factor.shape[1]) for factor in self.pairs}

    def _estimate_norm(self, factor):
        """Estimate the spectral norm of `factor` by one step of a power iteration that persists across calls."""
        image = factor @ (self.directions[factor] / self.directions[factor].norm())
        self.directions[factor] = image @ factor
        return image.norm().item()

    def get_update_scale(self, matrix):
        if matrix.flat_buffer not in self.pairs:
            return super().get_update_scale(matrix)
        a, b = self.pairs[matrix.flat_buffer]
        if self.rule == "spectron":
            return super().get_update_scale(matrix) / (1 + sum(map(self._estimate_norm, (a, b))))
        # √(fan-out / fan-in), scaled to equal the default scale for a square matrix of the model's width.
        rows, columns = matrix.shape
        return 0.2 * math.sqrt(min(a.shape[1], b.shape[0]) * rows / columns)


@torch.no_grad()
def build_model(trial):
    torch.manual_seed(trial.seed)
    model = LowRankForCausalLM(trial.build_config())
    for module in model.modules():
        if trial.svd_start and isinstance(module, Projection) and module.rank:
            dense = model.config.initializer_range * torch.randn(module.out_features, module.in_features)
            left, values, right = torch.linalg.svd(dense, full_matrices=False)
            roots = values[: module.rank].sqrt()
            module.a.copy_(roots[:, None] * right[: module.rank])
            module.b.copy_(left[:, : module.rank] * roots)
    return model


def build_optimizer(trial, model):
    groups = {}
    for name, parameter in model.named_parameters():
        lr_factors = {"a": trial.factor_rate, "b": trial.factor_rate, "beta": trial.beta_rate}
        lr_factor = lr_factors.get(name.rpartition(".")[2], trial.embedding_rate if "embed" in name else 1)
        muon = trial.optimizer == "muon" and parameter.ndim == 2 and ".layers." in name
        decays = parameter.ndim == 2 and (trial.decay_embeddings or "embed" not in name)
        groups.setdefault((lr_factor, muon, trial.weight_decay if decays else 0.0), []).append(parameter)
    param_groups = [
        {"params": parameters, "lr": trial.lr * lr_factor, "muon": muon, "weight_decay": decay}
        for (lr_factor, muon, decay), parameters in groups.items()
    ]
    create = Muon if trial.step_size == "adamw" else partial(CustomScaleMuon, model=model, rule=trial.step_size)
    return create(param_groups, momentum=trial.momentum, betas=(0.9, trial.beta2))


def get_lr_factor(step, steps):
    """`train`'s default schedule."""
    warmup = steps // 10
    progress = (step - warmup) / (steps - warmup - 1)
    return (step + 1) / warmup if step < warmup else 0.1 + 0.9 * (1 + math.cos(math.pi * progress)) / 2


def train_trial(trial, training, validation):
    started, model = time.process_time(), build_model(trial)
    masters = copy.deepcopy(model) if trial.precision == "bf16" else model
    model.to(torch.float32 if trial.precision == "fp32" else torch.bfloat16)
    set_recompute(model, "none", compile=False)
    optimizer, parameters = build_optimizer(trial, masters), list(masters.parameters())
    copies = [] if masters is model else list(zip(parameters, model.parameters(), strict=True))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, partial(get_lr_factor, steps=trial.steps))
    order = torch.randperm(len(training), generator=torch.Generator().manual_seed(trial.seed))
    for indices in order[: trial.steps * trial.rows].view(trial.steps, trial.rows):
        model(training[indices], labels=training[indices]).loss.backward()
        for master, parameter in copies:
            master.grad, parameter.grad = parameter.grad.float(), None
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        for master, parameter in copies:
            parameter.data.copy_(master)
        schedule.step()
    with torch.no_grad():
        losses = [model.eval()(batch, labels=batch).loss.item() for batch in validation.split(32)]
    betas = model.get_betas().flatten().tolist() if trial.projection == "crnet" else [0]
    loss = sum(losses) / len(losses)
    return {"loss": loss, "betas": [min(betas), max(betas)], "seconds": time.process_time() - started}


def load_documents(text, english):
    """Return the training and validation documents: the files `english`, or else Python's standard library."""
    if text == "english":
        lines = (gzip.decompress(Path(path).read_bytes()).splitlines() for path in english)
        return [[json.loads(line)["text"] for line in part] for part in lines]
    files = [path.read_text(errors="replace") for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))]
    return [file for number, file in enumerate(files) if number % 10], files[::10]


class Lab:
    """Runs each trial once. Several processes may share `directory`."""

    def __init__(self, english, directory):
        self.english, self.directory, self.log = english, directory, directory / "results.jsonl"
        directory.mkdir(exist_ok=True)
        self.log.touch()
        self.load_sequences = cache(self._load_sequences)

    def _load_sequences(self, text):
        if not (path := self.directory / f"{text}.pt").exists():
            parts, tokenizer = load_documents(text, self.english), ByteLevelBPETokenizer()
            tokenizer.train_from_iterator(parts[0][::4], VOCAB_SIZE, show_progress=False)
            ids = [torch.tensor([i for item in tokenizer.encode_batch(part) for i in item.ids]) for part in parts]
            training, validation = (part.unfold(0, SEQ_LEN, SEQ_LEN) for part in ids)
            torch.save((training, validation[:: len(validation) // VALIDATION_SIZE][:VALIDATION_SIZE]), path)
        return torch.load(path)

    def run_trial(self, trial):
        for record in map(json.loads, self.log.read_text().splitlines()):
            if Trial(**record.pop("trial")) == trial:
                return record
        result = train_trial(trial, *self.load_sequences(trial.text))
        with self.log.open("a") as file:
            print(json.dumps({"trial": asdict(trial)} | result), file=file)
        return result

    def get_loss(self, trial):
        return self.run_trial(trial)["loss"]

    def tune_lr(self, trial):
        """Return `trial` at an `lr` whose loss is no higher than that at half and at twice that `lr`."""
        for factor in (2, 0.5):
            while self.get_loss(other := replace(trial, lr=trial.lr * factor)) < self.get_loss(trial):
                trial = other
        return trial
