"""Atomic writes of files and directories, and JSON records that carry a format version."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ds_lowrank.errors import UserError

MAX_SETTINGS_BYTES = 1 << 20
MAX_RECORD_BYTES = 1 << 26


class NewerFormatError(UserError):
    """The file is valid, but a later release wrote it."""


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def get_partial_path(path: Path) -> Path:
    """Return the temporary path at which `path` is written until it is complete."""
    return path.with_name(f".{path.name}.partial")


def apply_umask(directory: Path) -> None:
    """Give the files in `directory` the mode that the umask allows: safetensors creates them as owner-only."""
    mode = directory.stat().st_mode & 0o666
    for path in directory.rglob("*"):
        if path.is_file() and not path.is_symlink():
            with suppress(OSError):  # a mounted bucket has no modes
                path.chmod(mode)


def publish_partial(path: Path) -> None:
    """Flush the file or directory at `get_partial_path(path)` to disk, and atomically rename it to `path`."""
    partial = get_partial_path(path)
    apply_umask(partial)
    for part in (*partial.rglob("*"), partial):
        flush_to_disk(part)
    partial.replace(path)
    flush_to_disk(path.parent)


def check_writable(directory: Path) -> None:
    """Create `directory`, and raise UserError if a file cannot be written in it."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise UserError(f"Cannot write to {directory}: {error.strerror}.") from None


def write_bytes(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    get_partial_path(path).write_bytes(content)
    publish_partial(path)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


@contextmanager
def create_directory_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary directory, which becomes `path` if the block succeeds. `path` must be absent or empty."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UserError(f"{path} already exists. Choose another --output, or remove it.")
    path = path.resolve()
    partial = get_partial_path(path)
    check_writable(path.parent)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        yield partial
        publish_partial(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def write_record(path: Path, kind: str, version: int, content: Mapping[str, Any]) -> None:
    record = {"format": f"ds-lowrank/{kind}", "format_version": version, **content}
    write_text(path, json.dumps(record, indent=1, ensure_ascii=False) + "\n")


def read_record(path: Path, kind: str, version: int) -> dict[str, Any]:
    """Return the content of the record at `path`, which must be of `kind` and of a format up to `version`."""
    try:
        if path.stat().st_size > MAX_RECORD_BYTES:
            raise ValueError("it is larger than 64 MiB, the limit for a record")
        record = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error
    if not isinstance(record, dict) or record.pop("format", None) != f"ds-lowrank/{kind}":
        raise UserError(f"{path} is not a ds-lowrank {kind} file.")
    stored = record.pop("format_version", None)
    if stored not in range(1, version + 1):
        error_class = NewerFormatError if isinstance(stored, int) and stored > version else UserError
        raise error_class(f"{path} has format version {stored}, and this release reads {version}. Upgrade ds-lowrank.")
    return record


def read_settings_file(path: Path) -> dict[str, Any]:
    """Read the JSON object at `path`. As in DeepSpeed, comments and trailing commas are allowed."""
    import hjson

    def reject_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        block: dict[str, Any] = {}
        for key, value in pairs:
            if key in block:
                raise ValueError(f"the key {key!r} appears twice")
            block[key] = value
        return block

    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_SETTINGS_BYTES + 1)
        if len(text) > MAX_SETTINGS_BYTES:
            raise ValueError("it is larger than 1 MiB, the limit for a settings file")
        content = hjson.loads(text, object_pairs_hook=reject_duplicates)
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except RecursionError as error:
        raise UserError(f"Cannot read {path}: it is nested too deeply.") from error
    except (OSError, ValueError, IndexError) as error:
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error
    if not isinstance(content, dict) or not content:
        raise UserError(f"{path} must hold one JSON object with at least one key.")
    return content
