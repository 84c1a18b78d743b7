"""Times each interface on one model: python -m benchmarks.interfaces MODEL BATCH_SIZE SEQ_LEN STEPS

Each interface gets AdamW, and the settings of a long run, which is compiled where that saves time.
"""

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import ds_lowrank
from ds_lowrank.distributed import process_group
from ds_lowrank.distributed.launcher import LocalLauncher
from ds_lowrank.recompute import RecomputeConfig

DEVICE = process_group.get_device_type()
MODEL_OVERRIDES = {"vocab_size": 320}  # what `train` gives the byte tokenizer


def time_call(call, *arguments, **options):
    start_time = time.perf_counter()
    call(*arguments, **options)
    return time.perf_counter() - start_time


def time_subcommand(*argv):
    command = [sys.executable, "-m", "ds_lowrank", *map(str, argv)]
    return time_call(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)


def record_step_times(interface, model, batches, directory):
    """Return each optimizer step's end time. The interface `deepspeed` is the same engine with no reporting."""
    from transformers import TrainerCallback, TrainingArguments

    from ds_lowrank import Trainer
    from ds_lowrank.config.merge import merge_config
    from ds_lowrank.config.resolve import resolve_config
    from ds_lowrank.settings import JobConfig
    from ds_lowrank.training.initialize import start_engine

    end_times, batch_size = [], batches.shape[1]
    merged = merge_config(JobConfig(micro_batch=batch_size, optimizer="adamw"))
    resolved_config = resolve_config(merged, model.config, 1, DEVICE)
    if interface == "Trainer":

        class StepTimer(TrainerCallback):
            def on_step_end(self, *_arguments, **_options):
                end_times.append(time.perf_counter())

        options = {"per_device_train_batch_size": batch_size, "num_train_epochs": 1, "save_strategy": "no"}
        options |= {"bf16": resolved_config.zero_config.dtype == torch.bfloat16}
        arguments = TrainingArguments(directory / "trainer", deepspeed="ds_configs/zero2.json", **options)
        data = [{"input_ids": ids, "labels": ids} for ids in batches.flatten(0, 1)]
        Trainer(model, arguments, train_dataset=data, callbacks=[StepTimer]).train()
        return end_times
    if interface == "deepspeed":
        engine = start_engine(model, resolved_config)
    else:
        engine = ds_lowrank.initialize(model=model, config=resolved_config.config.values)[0]
    for ids in batches.to(engine.device):
        engine.backward(engine(input_ids=ids, labels=ids).loss)
        engine.step()
        end_times.append(time.perf_counter())
    return end_times


def measure_interface(model, batch_size, seq_len, steps, interface, directory):
    config = ds_lowrank.LowRankConfig.from_preset(model, **MODEL_OVERRIDES)
    batches = torch.randint(256, (steps, batch_size, seq_len))
    end_times = record_step_times(interface, ds_lowrank.LowRankForCausalLM(config), batches, directory)
    step_seconds = torch.tensor(end_times, dtype=torch.float64).diff()[2:].median().item()
    (directory / "throughput").write_text(str(batch_size * seq_len / step_seconds))


def main(model, batch_size, seq_len, steps, directory):
    job, run = ("--model", model, "--micro-batch", batch_size, "--seq-len", seq_len), directory / "run"
    train = ("train", *job, "--output", run, "--eval-tokens", seq_len, "--optimizer", "adamw")
    config = ds_lowrank.LowRankConfig.from_preset(model)
    should_compile = RecomputeConfig().should_compile(config, batch_size * seq_len, DEVICE)
    train += ("--compile" if should_compile else "--no-compile",)
    seconds = {"--help": time_subcommand("--help"), "plan": time_subcommand("plan", *job)}
    train_seconds = time_subcommand(*train, "--steps", steps)
    speeds = [json.loads(line)["tokens_per_second"] for line in (run / "metrics.jsonl").read_text().splitlines()]
    seconds["train, less its steps"] = train_seconds - sum(batch_size * seq_len / speed for speed in speeds)
    seconds["resume for a step, and save"] = time_subcommand(*train, "--steps", steps + 1)
    seconds["eval"] = time_subcommand("eval", run, "--eval-tokens", 8192)
    seconds["export"] = time_subcommand("export", run, "--output", directory / "export")
    seconds["report"] = time_subcommand("report", run, "--output", directory / "report.html")
    shutil.rmtree(run)
    throughputs = {"train": statistics.median(speeds[2:])}
    for interface in ("deepspeed", "initialize", "Trainer"):
        argv = [*map(str, (model, batch_size, seq_len, steps, interface, directory))]
        with LocalLauncher("benchmarks.interfaces", argv, 1, DEVICE, stdout=subprocess.DEVNULL) as launch:
            assert launch.wait() == 0
        throughputs[interface] = float((directory / "throughput").read_text())
    for name, value in seconds.items():
        print(f"| {name} | {value:.1f} s |")
    for name, throughput in throughputs.items():
        print(f"| {name} | {throughput:,.0f} tokens/s ({throughput / throughputs['deepspeed']:.2f}x) |")


if __name__ == "__main__":
    name, *numbers = (argument for argument in sys.argv[1:] if not argument.startswith("--local_rank"))
    if inner := numbers[3:]:
        measure_interface(name, *map(int, numbers[:3]), inner[0], Path(inner[1]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(name, *map(int, numbers), Path(scratch))
