"""Assigns a directory's files to splits, following the naming conventions of `datasets`."""

import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from ds_lowrank.data.spec import DataSpec
from ds_lowrank.errors import UserError, format_error

Splits = dict[str, list[Path]]

_HELD_OUT_SPLITS = ("validation", "valid", "val", "dev", "test")
_SPLIT_BY_KEYWORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_SHARDED = re.compile(r"data/(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*")
_VALIDATION_NAME = re.compile(r"([^/]*[-._])?val(id|idation)?([-._\d]|of)*[./].*", re.I)
_TEST_NAME = re.compile(r"test([-._\d]|of)*[./].*", re.I)


def select_split(source: str, splits: Sequence[str], spec: DataSpec, evaluation: bool) -> str:
    """Return `spec.split`, or by default `train` or, for `evaluation`, the first held-out name in `splits`."""
    defaults = [*_HELD_OUT_SPLITS, *(splits if len(splits) == 1 else ())] if evaluation else ["train"]
    candidates = [spec.split] if spec.split else defaults
    for split in candidates:
        if split in splits:
            return split
    raise UserError(f"{source} has no split {candidates[0]!r}. Choose one of {', '.join(splits)} with --split.")


def find_splits(root: Path, paths: list[Path], is_requested: bool) -> Splits:
    """Group the `paths` under `root` by split; empty if there are none. `is_requested` means --split is set."""
    names = {path: path.relative_to(root).as_posix() + ("/" if path.is_dir() else "") for path in paths}

    def group_paths(match_split: Callable[[str], str | None]) -> Splits:
        splits: Splits = {}
        for path, name in names.items():
            if split := match_split(name):
                splits.setdefault(split, []).append(path)
        return splits

    if splits := _read_declared_splits(root, names) or group_paths(_match_shard_name):
        return splits
    # `datasets` would make one "training-notes.md" the entire train split, so matches must cover half of the bytes.
    splits = group_paths(_match_directory_name) or group_paths(_match_file_name)
    matched = [path for part in splits.values() for path in part]
    is_majority = 2 * _sum_file_sizes(matched) >= _sum_file_sizes(paths)
    is_dataset = "train" in splits and (len(splits) > 1 or is_requested) and is_majority
    if is_dataset or len(matched) == len(paths):
        return splits
    splits = group_paths(_match_held_out_name)
    return splits if len(splits) > 1 else {}


def _sum_file_sizes(paths: list[Path]) -> int:
    return sum(path.stat().st_size for path in paths if path.exists())


def _match_shard_name(name: str) -> str | None:
    return match[1] if (match := _SHARDED.fullmatch(name)) else None


def _match_directory_name(name: str) -> str | None:
    return _match_last_keyword(name.rpartition("/")[0])


def _match_file_name(name: str) -> str | None:
    return _match_last_keyword(PurePosixPath(name).name)


def _match_last_keyword(text: str) -> str | None:
    words = re.split(r"[-._ 0-9/]", text.lower())
    return next((_SPLIT_BY_KEYWORD[word] for word in reversed(words) if word in _SPLIT_BY_KEYWORD), None)


def _match_held_out_name(name: str) -> str:
    """Classify a file in a directory without split names, such as many books and one valid.txt."""
    if _VALIDATION_NAME.fullmatch(name):
        return "validation"
    return "test" if _TEST_NAME.fullmatch(name) else "train"


def _read_declared_splits(root: Path, names: dict[Path, str]) -> Splits:
    """Return the splits of the default or only config in the YAML header of the dataset card."""
    readme = root / "README.md"
    header = readme.is_file() and re.match(r"\s*---\s*\n(.*?)\n---", readme.read_text("utf-8-sig", "replace"), re.S)
    if not header or "data_files:" not in header[1]:
        return {}
    import yaml

    try:
        configs = yaml.safe_load(header[1]).get("configs", [])
        defaults = [config for config in configs if config.get("default") or config.get("config_name") == "default"]
        config: dict[str, Any] = configs[0] if len(configs) == 1 else next(iter(defaults), {})
        splits: Splits = {}
        for entry in config.get("data_files", []):
            if isinstance(entry, dict):
                patterns = [entry["path"]] if isinstance(entry["path"], str) else entry["path"]
                patterns = [pattern.removeprefix("./").replace("**/", "*") for pattern in patterns]
                splits[str(entry["split"])] = [
                    path for path, name in names.items() if any(fnmatchcase(name, pattern) for pattern in patterns)
                ]
    except (yaml.YAMLError, AttributeError, LookupError, TypeError, RecursionError) as error:
        raise UserError(f"Cannot read the splits that {readme} declares: {format_error(error)}") from error
    return {split: paths for split, paths in splits.items() if paths}
