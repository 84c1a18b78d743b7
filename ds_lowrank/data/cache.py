"""Cache entries: directories that are built once and shared between runs."""

import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
from filelock import FileLock

from ds_lowrank.errors import UserError
from ds_lowrank.storage import create_directory_atomically, read_record, write_record


def get_file_version(path: Path) -> tuple[str, int, int, int]:
    """Return a value that changes with any write. Unlike mtime, ctime cannot be set back."""
    stat_result = path.stat()
    return str(path.resolve()), stat_result.st_size, stat_result.st_mtime_ns, stat_result.st_ctime_ns


def _get_cache_root() -> Path:
    return Path(os.environ.get("DS_LOWRANK_CACHE") or "~/.cache/ds-lowrank").expanduser()


def check_once(key: str, check: Callable[[], None]) -> None:
    """Run `check` unless it has passed under `key` before. If the cache is not writable, it runs every time."""
    marker = _get_cache_root() / f"{key}.passed"
    if not os.path.exists(marker):  # noqa: PTH110 (Path.exists raises if the directory is unreadable)
        check()
        with suppress(OSError):
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()


def get_cached_file(key: str, iter_chunks: Callable[[], Iterable[np.ndarray]], dtype: np.dtype) -> tuple[Path, int]:
    """Return the path and element count of the file that caches the concatenation of `iter_chunks()`."""

    def build_entry(directory: Path) -> None:
        with (directory / "array.bin").open("wb") as file:
            size = sum(file.write(chunk.tobytes()) for chunk in iter_chunks())
        write_record(directory / "array.json", "cached-array", 1, {"bytes": size})

    def load_entry(directory: Path) -> tuple[Path, int]:
        path, size = directory / "array.bin", read_record(directory / "array.json", "cached-array", 1).get("bytes")
        if not path.exists() or path.stat().st_size != size:
            raise UserError(f"{path} is corrupt.")
        return path, size // dtype.itemsize

    return get_cache_entry(key, build_entry, load_entry)


def get_cache_entry[Entry](key: str, build: Callable[[Path], object], load: Callable[[Path], Entry]) -> Entry:
    """Return `load(directory)`. If that raises UserError (missing or corrupt), call `build` and load again."""
    root = _get_cache_root()
    entry = root / key
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / f"{key}.lock"):
            try:
                return load(entry)
            except UserError:
                shutil.rmtree(entry, ignore_errors=True)
            with create_directory_atomically(entry) as directory:
                build(directory)
            return load(entry)
    except OSError as error:
        raise UserError(
            f"Cannot write the token cache in {root}: {error.strerror}. Set DS_LOWRANK_CACHE to another directory."
        ) from error
