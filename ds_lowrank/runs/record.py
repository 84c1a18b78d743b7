"""The schema of run.json, and the names, versions and readers of the records that runs, profiles and sweeps write."""

import json
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

from ds_lowrank import __version__
from ds_lowrank.errors import UserError
from ds_lowrank.runs.migrations import migrate_run_record
from ds_lowrank.runs.schemas import NonNegativeFloat, NonNegativeInt, Prediction
from ds_lowrank.settings import FLAG_OF_KEY, format_flag
from ds_lowrank.settings.config_tree import RESUMED_RUN, Origin, OriginKind, StoredValue
from ds_lowrank.storage import MAX_RECORD_BYTES, read_record

RUN_FILE, METRICS_FILE, SWEEP_FILE = "run.json", "metrics.jsonl", "sweep.json"
RUN_VERSION = 2
PROFILE_VERSION = SWEEP_VERSION = 1
_TOP_LEVEL = ("recompute", "world_size", "device", "precision", "warmup_steps", "lr_factor", "validation_corpus")
_GRADIENT_DTYPE = "ds_config.data_types.grad_accum_dtype"
_DISPLAY_NAMES = {
    "world_size": "the number of ranks",
    "device": "the device",
    "validation_corpus": "the validation data",
}
_SOURCE_NAME_KEYS = ("settings.model", "settings.init_from")  # aliases of content that cannot change


class Change(TypedDict):
    """A setting that a resume changed, for the steps after `step`."""

    step: int
    setting: str
    was: Any
    now: Any


class Counts(TypedDict):
    parameters: NonNegativeInt
    non_embedding_parameters: NonNegativeInt
    flops_per_token: NonNegativeInt


class StartedFrom(TypedDict):
    """The weights that --init-from named."""

    name: str
    fingerprint: str
    path: NotRequired[str]
    step: NotRequired[int | None]
    projection: NotRequired[str]
    optimizer_state: NotRequired[bool]
    validation: NotRequired[dict[str, Any]]


class RunRecord(TypedDict):
    """The content of run.json; see docs/formats.md. `train` writes every key, and `report` needs the required ones."""

    model: dict[str, Any]
    identity: dict[str, Any]
    settings: dict[str, Any]
    validation_corpus: NotRequired[str | None]
    counts: NotRequired[Counts]
    recompute: str
    precision: NotRequired[str]
    warmup_steps: NotRequired[NonNegativeInt]
    lr_factor: NotRequired[NonNegativeFloat]
    ds_config: dict[str, StoredValue]
    world_size: NonNegativeInt
    device: str
    versions: NotRequired[dict[str, str]]
    working_folder: str
    written_ds_config: dict[str, Any] | None
    changes: list[Change]
    started_from: StartedFrom | None
    has_saved: bool
    prediction: NotRequired[dict[str, Prediction] | None]


def get_library_versions() -> dict[str, str]:
    return {"ds-lowrank": __version__} | {name: version(name) for name in ("torch", "deepspeed", "transformers")}


def read_run(directory: Path, step: int | None = None) -> RunRecord:
    """Read the record of the run in `directory`, in the current format.

    It holds the latest settings or, given `step`, those with which that optimizer step was trained.
    """
    content = read_record(directory / RUN_FILE, "run", RUN_VERSION)
    if not all(isinstance(content.get(part), dict) for part in ("model", "identity", "settings", "ds_config")):
        raise UserError(f"{directory / RUN_FILE} is corrupt: it lacks model, identity, settings or ds_config.")
    record = migrate_run_record(content)
    while step is not None and record["changes"] and record["changes"][-1]["step"] >= step:
        _restore_previous_value(record, record["changes"].pop())
    return cast(RunRecord, record)


def _restore_previous_value(record: dict[str, Any], change: Change) -> None:
    """Restore in `record` the value from before `change`, and keep the corresponding flag from overriding it."""
    part, _, name = change["setting"].partition(".")
    value = change["was"]
    if part == "ds_config":
        record[part][name] = StoredValue(value=value, origin=str(RESUMED_RUN))
        if value is None:
            del record[part][name]
        if name in FLAG_OF_KEY:
            record["settings"][FLAG_OF_KEY[name]] = None
    elif name:
        record[part][name] = value
    elif part in record["settings"]:
        record[part] = record["settings"][part] = value
    else:
        record[part] = value


def read_metrics(directory: Path) -> Iterator[dict[str, Any]]:
    """Yield each step's record in `directory`, except an incomplete last line from a running or killed job."""
    path = directory / METRICS_FILE
    with path.open("rb") as file:
        for line_number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_BYTES + 1), b""), 1):
            if len(line) > MAX_RECORD_BYTES:
                raise UserError(f"{path}, line {line_number}, is larger than 64 MiB, the limit for a record.")
            try:
                if line.strip():
                    yield json.loads(line)
            except (ValueError, RecursionError) as error:
                if line.endswith(b"\n"):
                    raise UserError(f"{path}, line {line_number}, is not JSON.") from error


def flatten_settings(record: Mapping[str, Any]) -> dict[str, Any]:
    """Return the effective values of `record` by dotted key. A flag appears only under the key that it sets."""
    settings = {key: record[key] for key in _TOP_LEVEL if key in record}
    for part in ("model", "identity", "settings", "versions"):
        settings |= {f"{part}.{key}": value for key, value in record.get(part, {}).items()}
    settings |= {f"ds_config.{key}": entry["value"] for key, entry in record["ds_config"].items()}
    for name in (*FLAG_OF_KEY.values(), *_TOP_LEVEL, *record["identity"], "set"):
        settings.pop(f"settings.{name}", None)
    if settings.get(_GRADIENT_DTYPE) == "bf16":  # equivalent to an absent key: gradients accumulate in their own dtype
        del settings[_GRADIENT_DTYPE]
    settings.pop("ds_config.timers.throughput.synchronized", None)  # older runs lack it, and it only affects a timer
    if "ds_config.scheduler.type" in settings:  # the scheduler block defines the warm-up
        settings.pop("warmup_steps", None)
    return settings


def find_changes(previous: RunRecord, record: RunRecord, step: int) -> list[Change]:
    """List the settings in which `record`, of a resume after `step`, differs from `previous`."""
    before, after = flatten_settings(previous), flatten_settings(record)
    # Neither a setting that is newer than the run nor a new default for the layout counts as a change.
    new_keys = [
        f"ds_config.{key}"
        for key, entry in record["ds_config"].items()
        if Origin.from_string(entry["origin"]).kind is not OriginKind.LAYOUT
    ]
    return [
        Change(step=step, setting=key, was=before.get(key), now=after.get(key))
        for key in dict.fromkeys((*before, *new_keys))
        if before.get(key) != after.get(key) and not key.startswith("model.") and key not in _SOURCE_NAME_KEYS
    ]


def format_value(value: Any) -> str:
    if value is None:
        return "not set"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def format_change(change: Change) -> str:
    part, _, name = change["setting"].partition(".")
    if part == "ds_config":
        name = format_flag(FLAG_OF_KEY[name]) if name in FLAG_OF_KEY else f"the ds_config's {name}"
    elif part == "settings" or not name:
        name = _DISPLAY_NAMES.get(part) or format_flag(name or part)
    current, previous = format_value(change["now"]), format_value(change["was"])
    return f"From step {change['step'] + 1}, {name} is {current}; it was {previous}."
