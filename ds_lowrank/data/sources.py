"""Resolves the --data arguments to text shards, token files and prepared directories."""

import glob
import json
import logging
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ds_lowrank.data.formats import DECOMPRESSORS, READERS, TextFile, split_suffixes
from ds_lowrank.data.shards import DemoShard, HubShard, Shard, open_hub_shards
from ds_lowrank.data.spec import DataSpec
from ds_lowrank.data.splits import find_splits, select_split
from ds_lowrank.data.token_file import find_megatron_index, resolve_token_path
from ds_lowrank.errors import UserError, format_suggestion

MANIFEST = "prepared.json"
DEMOS = ("demo", "demo-validation")
TOKEN_SUFFIXES = (".npy", ".bin")
HUB_NAME = re.compile(r"(?P<owner>\w[\w.-]*)/(?P<name>\w[\w.-]*)(?P<config>:[\w.-]+)?", re.ASCII)
NOT_DATA = re.compile(
    r"\..*|__MACOSX|_SUCCESS|thumbs\.db|desktop\.ini|dataset_infos?\.json|(readme|licen[cs]e)(\.md|\.txt)?", re.I
)

Part = Shard | Path  # a shard of text, a token file or a prepared directory


@dataclass
class Sources:
    """The parts that one or more --data arguments resolve to."""

    shards: list[Shard] = field(default_factory=list)
    token_files: list[Path] = field(default_factory=list)
    prepared: list[Path] = field(default_factory=list)
    has_splits: bool = False

    @classmethod
    def from_parts(cls, parts: Iterable[Part]) -> "Sources":
        sources = cls()
        for part in parts:
            if isinstance(part, Path):
                (sources.prepared if part.is_dir() else sources.token_files).append(part)
            else:
                sources.shards.append(part)
        return sources

    def list_parts(self) -> list[Part]:
        return [*self.prepared, *self.token_files, *self.shards]

    def get_locations(self) -> set[Path | str]:
        return set(map(get_location, self.list_parts()))

    def drop_duplicates(self) -> "Sources":
        first: dict[Path | str, Part] = {}
        for part in self.list_parts():
            first.setdefault(get_location(part), part)
        return Sources.from_parts(first.values())


def get_location(part: Part) -> Path | str:
    """Return the resolved path of a local `part`, or the name of a demo or hub shard."""
    if isinstance(part, TextFile):
        return part.path.resolve()
    return part.resolve() if isinstance(part, Path) else part.name


def get_part_name(part: Part) -> str:
    return str(part) if isinstance(part, Path) else part.name


def merge_sources(per_source: Iterable[Sources]) -> Sources:
    return Sources.from_parts(part for sources in per_source for part in sources.list_parts())


def find_sources(spec: DataSpec, evaluation: bool) -> Sources:
    result = merge_sources(find_each_source(spec, evaluation))
    return result.drop_duplicates() if spec.rules.drops_duplicates else result


def find_each_source(spec: DataSpec, evaluation: bool) -> list[Sources]:
    """Resolve each entry of `spec.sources` separately."""
    per_source = [_find_source(source, spec, evaluation) for source in spec.sources]
    has_splits = any(sources.has_splits for sources in per_source)
    if spec.split not in (None, "train") and spec.rules.finds_splits and not has_splits:
        raise UserError(f"{spec.sources[0]} has no splits, so --split {spec.split} cannot apply. Omit it.")
    return per_source


def _find_source(source: str, spec: DataSpec, evaluation: bool) -> Sources:
    try:
        if source in DEMOS:
            return Sources([DemoShard(source, with_repeats=not spec.rules.drops_duplicates)])
        root, matches = _expand_glob(source)
        if matches:
            return _find_local(source, root, matches, spec, evaluation)
        if _is_hub_name(source):
            return Sources([*open_hub_shards(source, spec, evaluation)], has_splits=True)
        raise _make_missing_error(source)
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or source}: {error.strerror}.") from error


def _expand_glob(source: str) -> tuple[Path, list[Path]]:
    """Return the longest existing prefix of `source`, in which glob characters are literal, and the matches."""
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    if path.exists():
        return path, [path]
    token_path = Path(f"{path}.bin")  # Megatron's convention is to name the prefix of .bin and .idx
    if token_path.exists() and find_megatron_index(token_path):
        return token_path, [token_path]
    root = next(parent for parent in path.parents if parent.exists())
    names = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207 (skips hidden files)
    matches = {root / name for name in names if not NOT_DATA.fullmatch(Path(name).name)}
    return root, sorted(match for match in matches if matches.isdisjoint(match.parents))  # `**` matches parents too


def _find_local(source: str, root: Path, matches: list[Path], spec: DataSpec, evaluation: bool) -> Sources:
    result = Sources()

    def walk_tree(path: Path) -> Iterator[Path]:
        """Yield the data files and prepared directories at or under `path`, in a platform-independent order."""
        if not path.is_dir() or (path / MANIFEST).exists():
            yield path
        elif (path / "dataset_dict.json").exists():
            result.has_splits = True
            splits = _read_saved_list(path / "dataset_dict.json", "splits")
            yield from walk_tree(path / select_split(str(path), splits, spec, evaluation))
        elif (path / "state.json").exists() and (path / "dataset_info.json").exists():
            yield from (path / name for name in _read_saved_list(path / "state.json", "_data_files"))
        elif path.is_symlink() and path.resolve() in (parent.resolve() for parent in path.absolute().parents):
            raise UserError(f"{path} is a symlink to a directory that contains it. Remove the link.")
        else:
            for child in sorted(path.iterdir()):
                if not NOT_DATA.fullmatch(child.name):
                    yield from walk_tree(child)

    paths = list(dict.fromkeys(resolve_token_path(path) for match in matches for path in walk_tree(match)))
    may_have_splits = root.is_dir() and paths != [root] and not result.has_splits and spec.rules.finds_splits
    if may_have_splits and (splits := find_splits(root, paths, is_requested=spec.split is not None)):
        result.has_splits = True
        is_only_split = len(splits) == 1 and spec.split is None
        split = next(iter(splits)) if is_only_split else select_split(source, list(splits), spec, evaluation)
        if others := sorted(set(paths) - set(splits[split])):
            logging.getLogger(__name__).warning(
                f"Reading the {split} split of {source}, and not {summarize_names(map(str, others))}."
            )
        paths = splits[split]
    _add_paths(result, source, paths, spec)
    return result


def warn_ignored_flags(spec: DataSpec, sources: Sources, streaming: bool = True) -> None:
    """Log a warning for each field of `spec` that has no effect on `sources`."""
    files = [shard for shard in sources.shards if isinstance(shard, TextFile)]
    from_hub = any(isinstance(shard, HubShard) for shard in sources.shards)
    has_columns = from_hub or not all(file.is_plain for file in files)
    has_plain_text = any(file.is_plain for file in files)
    ignored = {
        "--text-column has no effect: no source has columns.": spec.text_column and not has_columns,
        "--token-dtype has no effect: no source is a token file.": spec.token_dtype and not sources.token_files,
        "--stream has no effect: the text is tokenized in advance.": spec.stream and not (streaming and sources.shards),
        "--no-whole-files has no effect: no source is a .txt or .md file.": not (spec.whole_files or has_plain_text),
    }
    for message, is_ignored in ignored.items():
        if is_ignored and spec.rules.checks_data:
            logging.getLogger(__name__).warning(message)


def summarize_names(names: Iterable[str]) -> str:
    first, *others = names
    return f"{first} and {len(others):,} more" if others else first


def _read_saved_list(path: Path, key: str) -> list[str]:
    """Return the split or file names that `datasets.save_to_disk` recorded under `key`."""
    try:
        return [entry if isinstance(entry, str) else entry["filename"] for entry in json.loads(path.read_bytes())[key]]
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise UserError(f"{path} is not in the format of save_to_disk: {error!r}.") from error


def _add_paths(sources: Sources, source: str, paths: list[Path], spec: DataSpec) -> None:
    if not paths:
        raise UserError(f"{source} contains no data files.")
    for path in paths:
        if path.is_dir():
            sources.prepared.append(path)
        elif not path.is_file():
            raise UserError(f"{path} is missing, or is a pipe or device. Data must be in files that can be read twice.")
        elif split_suffixes(path)[0] in READERS:
            sources.shards.append(TextFile(path, spec))
        elif path.suffix.lower() in TOKEN_SUFFIXES:
            sources.token_files.append(path)
        else:
            raise UserError(
                f"Cannot infer the format of {path} from its name. Rename it, or exclude it with a glob. Known: "
                f"{' '.join(READERS)} (also with {' '.join(DECOMPRESSORS)}) and token files {' '.join(TOKEN_SUFFIXES)}."
            )
    if sources.shards and sources.token_files:  # OLMo keeps .csv.gz indexes beside tokens
        raise UserError(
            f"{source} contains both token files ({sources.token_files[-1]}) and text ({sources.shards[-1].name}). "
            "Choose with a glob, such as 'DIRECTORY/*.npy'."
        )


def _is_hub_name(source: str) -> bool:
    """Whether `source` is a hub name. With a file suffix or an existing parent, it is treated as a mistyped path."""
    if not (match := HUB_NAME.fullmatch(source)):
        return False
    return bool(match["config"]) or not (re.search(r"\.[A-Za-z]\w*$", match["name"]) or Path(match["owner"]).is_dir())


def _make_missing_error(source: str) -> UserError:
    path = Path(source)
    siblings = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    hub_hint = "" if "/" in source else " A hub name is OWNER/NAME."
    hint = format_suggestion(path.name, [*siblings, *DEMOS]) or hub_hint
    return UserError(f"--data {source}: no such file or directory.{hint}")
