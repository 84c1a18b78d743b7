"""The `train` command, from its flags to the training loop."""

import shutil
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, cast

import torch
from rich.console import Console

from ds_lowrank.checkpoint.format import CheckpointReader
from ds_lowrank.checkpoint.state import restore_engine
from ds_lowrank.config.merge import MergedConfig, add_train_defaults, merge_config
from ds_lowrank.config.resolve import ResolvedConfig, resolve_config
from ds_lowrank.config.resume import (
    check_same_run,
    check_same_source,
    create_run_record,
    is_decay_extended,
    merge_resumed_config,
)
from ds_lowrank.data.model_tokenizer import resolve_model_tokenizer
from ds_lowrank.distributed import process_group
from ds_lowrank.distributed.log_redirect import redirect_stdout_to_file
from ds_lowrank.distributed.process_group import run_on_rank_zero
from ds_lowrank.distributed.watchdog import Watchdog
from ds_lowrank.errors import RunError, UserError
from ds_lowrank.integrations.deepspeed.shards import get_master_shards
from ds_lowrank.integrations.hf_model import LowRankForCausalLM
from ds_lowrank.model.counts import get_parameter_sizes
from ds_lowrank.planning.memory_model import Workload, compare_memory
from ds_lowrank.planning.search import plan_config
from ds_lowrank.pretrained.inherited_settings import merge_source_config
from ds_lowrank.pretrained.initializer import WeightInitializer, get_random_start_notes
from ds_lowrank.pretrained.source import PretrainedSource
from ds_lowrank.reporting.console import render_table
from ds_lowrank.reporting.formatting import format_millions
from ds_lowrank.runs.directory import ResumePoint, RunDirectory, find_resume_point
from ds_lowrank.runs.divergence import DivergenceMonitor
from ds_lowrank.runs.record import RUN_FILE, RunRecord, find_changes, format_change
from ds_lowrank.runs.schemas import Prediction
from ds_lowrank.settings import JobConfig, TrainArguments
from ds_lowrank.storage import create_directory_atomically
from ds_lowrank.training.initialize import start_engine
from ds_lowrank.training.loop import TrainingLoop, describe_instability
from ds_lowrank.training.model_factory import instantiate_model
from ds_lowrank.training.out_of_memory import handle_out_of_memory
from ds_lowrank.training.run_data import RunData, with_prepared_settings

# A command with any of these replaces a run that never took a step, instead of resuming it.
_DEFINING_FLAGS = {"model", "set", "data", "deepspeed_config", "init_from"}


def run_training(flags: TrainArguments, console: Console, *, trace_memory: bool = True) -> None:
    """Start or resume the run in `flags.output`, printing to `console`. Nothing is written until all checks pass.

    Without `trace_memory`, no memory use is predicted.
    """
    if flags.world_size and not flags.dry_run:
        raise UserError(f"--world-size {flags.world_size} goes with --dry-run. Otherwise the launcher sets it.")
    process_group.init_distributed()
    world_size, device = flags.world_size or process_group.get_world_size(), process_group.get_device_type()
    directory, data = RunDirectory(flags.output.expanduser()), RunData()
    with ExitStack() as stack:
        # 1. Merge the configuration: the flags over the stored run or, for a new run, over its source.
        stack.callback(directory.release_lock)
        existing, has_progress = run_on_rank_zero(lambda: _read_existing_run(directory, lock=not flags.dry_run))
        previous = existing if has_progress or not flags.model_fields_set & _DEFINING_FLAGS else None
        merged, source = _merge_train_config(flags, previous, directory, world_size, device)
        resolve_config(merged, merged.build_model_config(), world_size, device)  # validates before tokenizing
        job = merged.job

        # 2. Open the data, which determines the vocabulary, and resolve the configuration for that model.
        watchdog = stack.enter_context(Watchdog(directory.logs, job.hang_seconds))
        with watchdog.suspend():
            initializer = WeightInitializer(source) if source else None
            tokenizer = run_on_rank_zero(lambda: _select_tokenizer(job, source, previous, directory))
            data_job = job.with_overrides(tokenizer=tokenizer)
            corpus = run_on_rank_zero(lambda: data.open_corpora(data_job, console))
            model_config = merged.build_model_config(corpus.vocab_size)
            model_config.eos_token_id = corpus.eos_token_id
            model_config.max_position_embeddings = max(model_config.max_position_embeddings, job.seq_len)
            resolved_config = plan_config(merged, model_config, world_size, device)
        record = create_run_record(resolved_config, corpus.fingerprint, corpus.validation_fingerprint)
        record["written_ds_config"] = merged.user_config

        # 3. Find the initial state: a checkpoint, a source's weights or random weights.
        resume_point = ResumePoint()
        if previous and has_progress:
            check_same_run(previous, record, directory.path)
            resume_point = find_resume_point(directory, previous, record)
        checkpoint = resume_point.checkpoint
        if previous and previous["started_from"] and not checkpoint:
            with watchdog.suspend():
                initializer = WeightInitializer.from_record(previous["started_from"], directory.path)
        elif not job.init_from and not checkpoint:
            notes = [*resolved_config.config.notes, *get_random_start_notes(resolved_config.job)]
            resolved_config = resolved_config.replace_notes(notes)

        # 4. Print what will run. A finished run and a dry run end here.
        _print_config(resolved_config.with_train_notes(), console, flags.dry_run)
        run_on_rank_zero(lambda: data.print_epochs(job, resolved_config.global_batch, console))
        if checkpoint and resume_point.step >= job.steps:
            return _report_already_finished(directory, resume_point, console)
        if previous:
            _add_history(record, previous, resume_point, console)
        if initializer:
            record["started_from"] = run_on_rank_zero(
                lambda: initializer.prepare_run(resolved_config, record, data, console)
            )
        if flags.dry_run:
            return None

        # 5. Write the run directory.
        run_on_rank_zero(directory.acquire_lock)
        record["prediction"] = run_on_rank_zero(lambda: _predict_memory(resolved_config)) if trace_memory else {}
        run_on_rank_zero(lambda: _initialize_run_directory(directory, existing, record, resume_point, data))
        if not all(process_group.run_and_all_gather((directory.path / RUN_FILE).exists)):
            raise UserError(f"--output {directory.path} must be on a file system that every node shares.")
        stack.enter_context(redirect_stdout_to_file(directory.logs / f"rank-{process_group.get_rank()}.log"))

        # 6. Build the engine and load the initial state.
        stack.enter_context(handle_out_of_memory(resolved_config))
        if initializer:
            with watchdog.suspend():
                initializer.fit_if_converting(resolved_config, data, directory.fitted, console)
        torch.manual_seed(job.seed)
        model = instantiate_model(LowRankForCausalLM, resolved_config.model, resolved_config)
        engine = start_engine(model, resolved_config)
        watchdog.extend_collective_timeouts()
        get_master_shards(engine)  # fails now if the engine's state could not be saved later
        if initializer and record["started_from"]:
            initializer.load_into(engine, record["started_from"]["optimizer_state"], directory.fitted)
        token_count = _restore_checkpoint(engine, checkpoint, data, console) if checkpoint else 0

        # 7. Train.
        divergence = resume_point.divergence_monitor or DivergenceMonitor()
        divergence.set_changes(record["changes"])
        loop = TrainingLoop(engine, resolved_config, directory, data, console, watchdog, divergence, token_count)
        return loop.run(flags.print_every, trace_memory)


def _read_existing_run(directory: RunDirectory, *, lock: bool) -> tuple[RunRecord | None, bool]:
    """Return the record in `directory`, if any, and whether that run has taken a step. `lock` locks it first."""
    if directory.read_previous_record() and lock:
        directory.acquire_lock()
    if (record := directory.read_previous_record()) is None:
        return None, False
    directory.check_checkpoints_exist(record)
    return record, directory.has_progress()


def _merge_train_config(
    flags: TrainArguments, previous: RunRecord | None, directory: RunDirectory, world_size: int, device: str
) -> tuple[MergedConfig, PretrainedSource | None]:
    """Merge `flags` over the run `previous` in `directory`, or else for a new run, whose source is returned too."""
    source = None
    if previous:
        merged = merge_resumed_config(flags, previous, world_size, device)
        check_same_source(previous, merged.job.init_from, directory.path)
    else:
        merged = merge_config(flags, flags.deepspeed_config)
        if merged.job.init_from is not None:
            source = PretrainedSource.from_name(merged.job.init_from)
            merged = merge_source_config(merged, source, world_size)
        merged = add_train_defaults(merged)
    return replace(merged, job=with_prepared_settings(merged.job)), source


def _select_tokenizer(
    job: JobConfig, source: PretrainedSource | None, previous: RunRecord | None, directory: RunDirectory
) -> str | None:
    """Return the tokenizer for `job`: that of `source` or, as `previous` resumes, the copy of it in `directory`."""
    if source:
        return resolve_model_tokenizer(source.tokenizer_directory, job.tokenizer)
    if previous and job.init_from and job.tokenizer == previous["settings"]["tokenizer"]:
        return str(directory.tokenizer)
    return job.tokenizer


def _add_history(record: RunRecord, previous: RunRecord, resume_point: ResumePoint, console: Console) -> None:
    """Add to `record` the history of `previous` and the changes of this resume from `resume_point`, and print those."""
    step = resume_point.step
    changes = find_changes(previous, record, step)
    if resume_point.is_rollback:
        console.print(f"The run was unstable. Rolling back to step {step}, its last healthy checkpoint.")
    for change in changes:
        console.print(format_change(change), soft_wrap=True)
    if is_decay_extended(previous, record, step):
        console.print("The learning rate had begun to decay. It now follows the longer schedule, so it may increase.")
    if step:  # steps that are repeated run under the current settings
        record["changes"] += [{**change, "step": min(change["step"], step)} for change in previous["changes"]]
        record["changes"] += changes
    record["started_from"] = previous["started_from"]
    record["has_saved"] = resume_point.checkpoint is not None


def _report_already_finished(directory: RunDirectory, resume_point: ResumePoint, console: Console) -> None:
    """Print that the run in `directory` ended at `resume_point`, or raise RunError if it ended diverged."""
    message = f"{directory.path} has already reached step {resume_point.step}."
    if resume_point.divergence_monitor and resume_point.divergence_monitor.is_unstable:
        raise RunError(f"{message} {describe_instability(resume_point.divergence_monitor)}")
    console.print(f"{message} Raise --steps to continue.", soft_wrap=True)


def _predict_memory(resolved_config: ResolvedConfig) -> dict[str, Prediction]:
    """Trace the memory use of `resolved_config` and of its baselines."""
    comparison = compare_memory(Workload.from_config(resolved_config))
    return {name: cast(Prediction, asdict(prediction)) for name, prediction in comparison._asdict().items()}


def _initialize_run_directory(
    directory: RunDirectory, existing: RunRecord | None, record: RunRecord, resume_point: ResumePoint, data: RunData
) -> None:
    """Rewind `directory`, which must still hold `existing`, to `resume_point`, and write `record` and the tokenizer."""
    if directory.read_previous_record() != existing:
        raise UserError(f"Another run has just used {directory.path}. Run the same command again to resume it.")
    checkpoint = resume_point.checkpoint
    metrics_bytes = CheckpointReader(checkpoint).manifest["metrics_bytes"] if checkpoint else 0
    directory.rename_checkpoints_after(resume_point)
    directory.start_run(record, metrics_bytes)
    if not checkpoint:
        shutil.rmtree(directory.tokenizer, ignore_errors=True)
        with create_directory_atomically(directory.tokenizer) as partial:
            data.corpus.tokenizer.save_pretrained(partial)


def _restore_checkpoint(engine: Any, checkpoint: Path, data: RunData, console: Console) -> int:
    """Load `checkpoint` into `engine` and the reader of `data`, and return the number of tokens trained on."""
    reader = CheckpointReader(checkpoint)
    restore_engine(engine, reader)
    if data.reader:
        data.reader.load_state_dict(reader.manifest["data"])
    console.print(f"Resuming from step {engine.global_steps}.")
    return reader.manifest["tokens"]


def _print_config(resolved_config: ResolvedConfig, console: Console, verbose: bool) -> None:
    """Print the model, batch size and notes of `resolved_config` and, if `verbose`, its full ds_config."""
    job, zero_config = resolved_config.job, resolved_config.zero_config
    parameters = format_millions(sum(get_parameter_sizes(resolved_config.model).values()))
    console.print(f"{job.model}: {parameters} parameters, recompute {resolved_config.recompute.mode}")
    console.print(
        f"ZeRO-{zero_config.stage}, {zero_config.precision} on {zero_config.world_size} × {zero_config.device}, "
        f"{resolved_config.global_batch} × {job.seq_len} tokens per step"
    )
    for note in resolved_config.config.notes:
        console.print(note, soft_wrap=True)
    if verbose:
        rows = ((key, entry["value"], entry["origin"]) for key, entry in resolved_config.config.with_origins().items())
        console.print(render_table("The effective ds_config", ("key", "value", "origin"), rows))
