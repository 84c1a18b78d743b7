"""Formats metrics and settings as short strings. A missing value is "n/a"."""

from collections.abc import Mapping
from typing import Any


def format_bytes(byte_count: float | None) -> str:
    if byte_count is None:
        return "n/a"
    return f"{byte_count / 2**30:,.2f} GiB" if abs(byte_count) >= 2**30 else f"{byte_count / 2**20:,.1f} MiB"


def format_number(value: float | None, spec: str) -> str:
    """Format `value` by `spec`, or in scientific notation from 1e15: a diverged perplexity has hundreds of digits."""
    return "n/a" if value is None else format(value, spec if abs(value) < 1e15 else ".2e")


def format_millions(count: int | None) -> str:
    return "n/a" if count is None else f"{count / 1e6:,.2f}M"


def format_duration(seconds: float | None) -> str:
    if seconds is None:
        return "n/a"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def format_memory(memory: Mapping[str, Any]) -> str:
    return (
        f"peak {format_bytes(memory['peak_bytes'])} (checkpointed {format_bytes(memory.get('checkpoint_peak_bytes'))}, "
        f"full-rank {format_bytes(memory.get('full_rank_checkpoint_peak_bytes'))})"
    )


def format_speed(record: Mapping[str, Any]) -> str:
    mfu = "" if record.get("mfu") is None else f"  MFU {record['mfu']:.1%}"
    return f"{record['tokens_per_second']:,.0f} tok/s{mfu}"


def format_step(record: Mapping[str, Any], steps: int, remaining_seconds: float | None) -> str:
    skipped = " SKIPPED" if record["skipped"] else ""
    return (
        f"step {record['step']}/{steps}{skipped}  loss {format_number(record['loss'], '.4f')}  "
        f"grad {format_number(record['grad_norm'], '.2f')}  lr {record['lr']:.2e}  {format_speed(record)}  "
        f"{format_memory(record['memory'])}  {format_duration(remaining_seconds)} left"
    )


def compute_savings(metrics: Mapping[str, Any]) -> dict[str, int]:
    """Return the peak bytes saved by each technique, negative for a cost. It uses traced peaks only, so they add up."""
    return {
        "architecture": metrics["full_rank_checkpoint_peak_bytes"] - metrics["checkpoint_peak_bytes"],
        "recomputation": metrics["checkpoint_peak_bytes"] - metrics["traced_peak_bytes"],
        "ZeRO": metrics["unsharded_peak_bytes"] - metrics["traced_peak_bytes"],
    }


def format_savings(savings: Mapping[str, int]) -> str:
    texts = {name: f"{'saves' if size >= 0 else 'costs'} {format_bytes(abs(size))}" for name, size in savings.items()}
    return (
        f"Against the checkpointed full-rank model, the architecture {texts['architecture']} and recomputation "
        f"{texts['recomputation']}. Against one rank with no offload, ZeRO {texts['ZeRO']}."
    )


def format_evaluation(metrics: Mapping[str, Any]) -> str:
    return (
        f"loss {format_number(metrics['loss'], '.4f')}  perplexity {format_number(metrics['perplexity'], ',.3f')}  "
        f"bits per byte {format_number(metrics['bits_per_byte'], '.4f')}  over {metrics['tokens']:,} tokens"
    )


def format_layout(settings: Mapping[str, Any]) -> str:
    accumulated = f" × {settings['accumulation']} accumulated" if settings["accumulation"] > 1 else ""
    offload = f", {' and '.join(settings['offload'])} on the host" if settings["offload"] else ""
    return f"micro-batch {settings['micro_batch']}{accumulated}, ZeRO-{settings['zero_stage']}{offload}"


def format_settings(settings: Mapping[str, Any]) -> str:
    """Format the recompute mode, micro-batch and ZeRO layout of a configuration summary."""
    checkpoints = f" with {settings['checkpoints']} checkpoints" if settings["checkpoints"] else ""
    return f"recompute {settings['recompute']}{checkpoints}, {format_layout(settings)}"


def format_job(settings: Mapping[str, Any]) -> str:
    optimizer = f"{settings['optimizer']}, " if "optimizer" in settings else ""  # records of 0.2.0 lack it
    return (
        f"{settings['model']}, vocabulary {settings['vocab_size']:,}, sequence {settings['seq_len']:,}, "
        f"{optimizer}{settings['precision']} on {settings['world_size']} × {settings['device']}"
    )
