"""Helpers that run inside ranks."""

import io
import json
import signal
from contextlib import contextmanager
from unittest.mock import patch

import torch
from deepspeed.utils import safe_get_full_fp32_param
from safetensors.torch import load_file

from ds_lowrank.checkpoint.format import get_checkpoint_step, list_checkpoints
from ds_lowrank.distributed import process_group
from ds_lowrank.errors import RunError, UserError
from ds_lowrank.integrations.deepspeed.zero3 import Zero3Shards
from ds_lowrank.reporting.console import create_console
from ds_lowrank.settings import TrainArguments
from ds_lowrank.training import loop
from ds_lowrank.training.entry import run_training

# DeepSpeed's defaults would keep a tiny model gathered, and hide faults.
ZERO3_NO_REUSE = {
    "stage3_param_persistence_threshold": 0,
    "stage3_max_reuse_distance": 0,
    "stage3_prefetch_bucket_size": 0,
}
ZERO3_PREFETCH = ZERO3_NO_REUSE | {"stage3_prefetch_bucket_size": 5000}
SMALL_MODEL = ("hidden_size=32", "intermediate_size=48", "num_hidden_layers=3", "rank=8", "beta_init=0.1")
SMALL_RUN = {"set": SMALL_MODEL, "seq_len": 16, "global_batch": 4, "steps": 6, "eval_data": ()}


def get_master_weights(engine):
    def get_master(parameter):
        master = safe_get_full_fp32_param(parameter) if parameter.requires_grad else None
        if master is None:
            master = getattr(parameter, "master_copy", Zero3Shards().gather_parameters([parameter])[0])
        return master.detach().float().cpu().clone()

    return {name: get_master(parameter) for name, parameter in engine.module.named_parameters()}


def call_train(output, **settings):
    """Run `train` with `settings`, and return its output or the UserError or RunError that it raised."""
    text = io.StringIO()
    try:
        run_training(TrainArguments.from_values(output=output, **settings), create_console(text))
    except (UserError, RunError) as error:
        return error
    return text.getvalue()


def run_train(output, **settings):
    """Like `call_train`, with the defaults of a small run."""
    return call_train(output, **SMALL_RUN | settings)


@contextmanager
def on_step(step, action):
    """Call `action(engine)` at the start of `step`."""

    def accumulate_gradients(engine, *batch, real=loop.accumulate_gradients):
        if engine.global_steps + 1 == step:
            action(engine)
        return real(engine, *batch)

    with patch.object(loop, "accumulate_gradients", accumulate_gradients):
        yield


def stop_after_step(step, output, signal_number=signal.SIGTERM, **settings):
    """Like `run_train`, but only the last rank receives `signal_number` during `step`."""
    is_last_rank = process_group.get_rank() + 1 == process_group.get_world_size()
    with on_step(step, lambda _: is_last_rank and signal.raise_signal(signal_number)):
        return run_train(output, **settings)


def list_checkpoint_names(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


def list_saved_steps(run):
    return sorted(map(get_checkpoint_step, list_checkpoints(run / "checkpoints")))


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and path.suffix != ".lock"}


def write_config(directory, **config):
    (path := directory / "ds_config.json").write_text(json.dumps(config))
    return str(path)


def assert_rejected(rank_pool, run, cause, **settings):
    before = read_files(run)
    error = rank_pool(1).run(run_train, run, **settings)
    assert isinstance(error, UserError)
    assert cause in str(error)
    assert read_files(run) == before


def load_metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def load_deterministic_metrics(run):
    names = ("step", "tokens", "loss", "lr", "grad_norm", "skipped", "epoch", "loss_scale", "betas")
    return [[record.get(name) for name in names] for record in load_metrics(run)]


def load_last_state(run):
    """Return every tensor of the newest checkpoint of `run`, with its fragments concatenated."""
    fragments = {}
    for shard in sorted(list_checkpoints(run / "checkpoints")[0].glob("*.safetensors")):
        for key, tensor in load_file(shard).items():
            name, _, start = key.rpartition("|")
            fragments.setdefault(name or f"{key} of {shard.name}", {})[int(start) if name else 0] = tensor
    return {name: torch.cat([parts[start] for start in sorted(parts)]) for name, parts in fragments.items()}


def assert_same_run(actual, expected):
    assert load_deterministic_metrics(actual) == load_deterministic_metrics(expected)
    torch.testing.assert_close(load_last_state(actual), load_last_state(expected), rtol=0, atol=0)


def assert_close_state(actual, expected):
    """Compare two runs' weights and optimizer state, allowing for the rounding of a different ZeRO layout."""
    states = [load_last_state(run) for run in (actual, expected)]
    actual, expected = ({key: tensor for key, tensor in state.items() if "|" in key} for state in states)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5)
