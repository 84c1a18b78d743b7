"""The jobs of a check, in order of importance, and their selection by `--parts`."""

import json
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

from benchmarks.gpu_check.protocol import GIB
from benchmarks.gpu_check.scheduler import Job

PARTS = ("tests", "train", "profiles", "kernels", "stream-kernel")
CONTEXT_BYTES = GIB  # a process's CUDA context and libraries
_SIZES = ("60m", "130m", "350m", "1b")
_MAX_TEST_WORKERS, _TEST_WORKER_BYTES, _LARGEST_TEST_BYTES = 8, 3 * GIB // 2, 10 * GIB
# The lower bounds of the baseline's micro-batch: at these sizes the host keeps an H100 busy.
_BASELINE_MICRO_BATCHES = {"60m": 256, "130m": 128, "350m": 128, "1b": 64}
_TINY_MODEL = {"set": ["num_hidden_layers=3"], "seq_len": 32, "cuda_graphs": True}


class Profile(NamedTuple):
    settings: dict[str, Any]  # flags of `ds-lowrank profile`
    baseline: str | None = None  # the profile with its `transformers` row, if that is another


def _describe_batch(model: str, micro_batch: int, seq_len: int) -> dict[str, Any]:
    return {"model": model, "micro_batch": micro_batch, "seq_len": seq_len, "optimizer": "adamw", "precision": "bf16"}


def _describe_default_batch(model: str) -> dict[str, Any]:
    return {"model": model, "global_batch": 512, "seq_len": 256, "optimizer": "adamw", "precision": "bf16"}


PROFILES = {
    "crnet-1b-16x1024": Profile(_describe_batch("crnet-1b", 16, 1024)),
    "cola-1b-16x1024": Profile(_describe_batch("cola-1b", 16, 1024), "crnet-1b-16x1024"),
    "crnet-1b-16x1024-masked": Profile(
        _describe_batch("crnet-1b", 16, 1024) | {"mask_documents": True}, "crnet-1b-16x1024"
    ),
    "crnet-1b-8x256": Profile(_describe_batch("crnet-1b", 8, 256)),
    "crnet-7b-16x256-lean": Profile(
        {"model": "crnet-7b", "micro_batch": 16, "seq_len": 256, "deepspeed_config": "zero3-lean", "optimizer": "muon"}
    ),
    **{
        f"{projection}-{size}-default": Profile(_describe_default_batch(f"{projection}-{size}"), f"full-{size}-default")
        for size in _SIZES
        for projection in ("crnet", "cola")
    },
    **{f"full-{size}-default": Profile(_describe_default_batch(f"full-{size}")) for size in _SIZES},
}


class Entry(NamedTuple):
    name: str
    parts: tuple[str, ...]
    module: str  # of this package
    options: dict[str, Any]
    gpu_bytes: int = CONTEXT_BYTES
    slot_count: int = 1


def _shrink_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """For a rehearsal on a CPU, where an emulator replaces the CUDA graphs."""
    batches = {name: size for name, size in (("micro_batch", 2), ("global_batch", 4)) if name in settings}
    tiny = settings | _TINY_MODEL | batches | {"model": f"{settings['model'].split('-')[0]}-tiny"}
    return tiny | ({"cuda_graphs": False} if "deepspeed_config" in settings else {})


def _list_entries(device: str, data: Sequence[str], slot_count: int) -> list[Entry]:
    def describe_trial(profile: str, variant: str, *parts: str, **options: Any) -> Entry:
        settings = PROFILES[profile].settings
        options |= {"settings": settings if device == "cuda" else _shrink_settings(settings), "variant": variant}
        return Entry(f"{profile}/{variant}", parts or ("profiles",), "trial_job", options)

    def describe_training(name: str, **settings: Any) -> Entry:
        settings |= {"model": "crnet-60m", "steps": 300, "save_every": 100} | ({"data": data} if data else {})
        if device == "cpu":
            settings = _shrink_settings(settings) | {"steps": 30, "save_every": 10}
        return Entry(f"train/{name}", ("train",), "train_job", {"settings": settings}, 4 * GIB, 2)

    def describe_defaults(size: str) -> list[Entry]:
        models = [f"{projection}-{size if device == 'cuda' else 'tiny'}" for projection in ("crnet", "cola")]
        bounds = {"min_micro_batch": _BASELINE_MICRO_BATCHES[size], "compared_models": models}
        return [
            describe_trial(f"crnet-{size}-default", "lowrank"),
            describe_trial(f"full-{size}-default", "transformers", **bounds),
            describe_trial(f"cola-{size}-default", "lowrank"),
        ]

    worker_count = max(1, min(_MAX_TEST_WORKERS, slot_count // 3))
    test_bytes = worker_count * _TEST_WORKER_BYTES + _LARGEST_TEST_BYTES
    has_liger = device == "cuda" and find_spec("liger_kernel") is not None
    return [
        describe_trial("crnet-1b-16x1024", "lowrank", "profiles", "kernels"),
        describe_trial("crnet-1b-16x1024", "transformers"),
        describe_trial("cola-1b-16x1024", "lowrank", "profiles", "kernels"),
        describe_training("default"),
        Entry("tests", ("tests",), "tests_job", {"worker_count": worker_count}, test_bytes, worker_count),
        Entry("stream-kernel", ("stream-kernel",), "stream_kernel_job", {}),
        describe_trial("crnet-1b-16x1024", "transformers-compiled"),
        describe_trial("crnet-1b-16x1024", "full-rank-checkpoint"),
        describe_trial("crnet-1b-8x256", "lowrank"),
        describe_trial("crnet-1b-8x256", "transformers"),
        describe_trial("crnet-1b-16x1024-masked", "lowrank"),
        describe_trial("crnet-7b-16x256-lean", "lowrank", "train", memory_limit=24 * GIB),
        # By default a run this short does not compile, so it would not cover the fused kernels.
        describe_training("compiled", compile=True),
        *describe_defaults("60m"),
        *([describe_trial("crnet-1b-16x1024", "transformers-liger")] if has_liger else []),
        describe_trial("crnet-1b-16x1024", "full-rank-none"),
        *describe_defaults("350m"),
        *describe_defaults("130m"),
        *describe_defaults("1b"),
        describe_trial("cola-1b-16x1024", "checkpoint"),
    ]


def select_jobs(selectors: Sequence[str], device: str, data: Sequence[str], slot_count: int) -> list[Job]:
    """A selector names a part, a profile or one job. An unknown one raises ValueError."""
    entries = _list_entries(device, data, slot_count)
    names = {entry.name: {entry.name, entry.name.split("/")[0], *entry.parts} for entry in entries}
    if unknown := set(selectors).difference(*names.values()):
        raise ValueError(
            f"--parts {' '.join(sorted(unknown))} is unknown. Use a part ({', '.join(PARTS)}), "
            f"or one of these jobs, with or without its suffix: {', '.join(names)}"
        )
    jobs = []
    for entry in entries:
        if names[entry.name].intersection(selectors):
            options = entry.options | {"device": device}
            if "kernels" in entry.parts and "kernels" in selectors:
                options["kernels_name"] = f"kernels/{entry.name.split('/')[0]}"
            command = [sys.executable, "-m", f"{__package__}.{entry.module}", json.dumps(options)]
            jobs.append(Job(entry.name, command, entry.gpu_bytes, entry.slot_count))
    return jobs
