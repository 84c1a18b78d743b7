"""Finds and reads the run, sweep and profile records at the paths given to `report`."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ds_lowrank.errors import UserError
from ds_lowrank.runs import record, schemas
from ds_lowrank.runs.record import METRICS_FILE, PROFILE_VERSION, RUN_FILE, SWEEP_FILE, SWEEP_VERSION
from ds_lowrank.storage import read_record


class ReportInput(NamedTuple):
    kind: str  # "run", "sweep" or "profile"
    name: str
    path: Path
    record: dict[str, Any]


def read_inputs(paths: Iterable[Path]) -> list[ReportInput]:
    """Read each record once. Its name is that of its directory or file, or its path if the name is not unique."""
    files = {file.resolve(): file for path in paths for file in _find_record_files(path)}
    inputs = [_read_input(file) for file in files.values()]
    counts = Counter((item.kind, item.name) for item in inputs)
    return [item._replace(name=str(item.path)) if counts[item.kind, item.name] > 1 else item for item in inputs]


def _find_record_files(path: Path) -> Iterator[Path]:
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    if path.is_file():
        yield path.with_name(RUN_FILE) if path.name == METRICS_FILE else path
    elif (path / RUN_FILE).exists() or (path / METRICS_FILE).exists():
        yield path / RUN_FILE
    elif (path / SWEEP_FILE).exists():
        yield path / SWEEP_FILE
    elif profiles := sorted(path.glob("[!.]*.json")):
        yield from profiles
    else:
        raise UserError(f"{path} is not a run, sweep or profile directory: no {RUN_FILE}, {SWEEP_FILE} or *.json.")


def _read_input(file: Path) -> ReportInput:
    directory = file.parent
    if file.name == RUN_FILE:
        run = schemas.validate_record(record.RunRecord, record.read_run(directory), file)
        return ReportInput("run", directory.resolve().name, directory, run)
    if file.name == SWEEP_FILE:
        sweep = schemas.validate_record(schemas.Sweep, read_record(file, "sweep", SWEEP_VERSION), file)
        sweep["trials"] = [{key: value for key, value in row.items() if value is not None} for row in sweep["trials"]]
        return ReportInput("sweep", directory.resolve().name, directory, sweep)
    profile = schemas.validate_record(schemas.Profile, read_record(file, "profile", PROFILE_VERSION), file)
    return ReportInput("profile", file.stem, file, profile)
