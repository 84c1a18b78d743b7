"""A ds_config as values by dotted key, each with its origin, and notes for the user."""

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict

from ds_lowrank.errors import UserError, format_suggestion
from ds_lowrank.settings import format_flag
from ds_lowrank.storage import read_settings_file

AUTO = "auto"
_AUTO_PREFIX = f"{AUTO}: "
BUNDLED_DIRECTORIES = [Path(__file__).parents[1] / name for name in ("ds_configs", "recipes")]
_MAX_DEPTH = 16
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d{1,3})?")
_TEXT_KEYS = ("name", "path", "project", "group", "team", "dir", "file", "workspace", "key")
_TEXT_SETTINGS = ("data", "eval_data", "tokenizer", "text_column", "split", "model", "output")


class OriginKind(Enum):
    FILE = auto()  # the user's ds_config states the value
    FLAG = auto()
    DEFAULT = auto()
    LAYOUT = auto()  # a default that depends on the world size or the batch sizes, so a resume derives it again
    DERIVED = auto()  # any other rule


class Origin(NamedTuple):
    """The source of a ds_config value. Decisions read `kind` and `replaced_auto`; `label` is for display."""

    kind: OriginKind
    label: str
    replaced_auto: bool = False  # the file had "auto" for this key

    @classmethod
    def from_flag(cls, setting: str) -> "Origin":
        return cls(OriginKind.FLAG, format_flag(setting))

    @classmethod
    def from_reason(cls, reason: str) -> "Origin":
        return cls(OriginKind.DERIVED, reason)

    @classmethod
    def from_string(cls, stored: str) -> "Origin":
        """Return the origin that run.json stores as the string `stored`. This is the inverse of `str`."""
        label = stored.removeprefix(_AUTO_PREFIX)
        kinds = {origin.label: origin.kind for origin in (USER_FILE, DEFAULT, LAYOUT)}
        kind = kinds.get(label, OriginKind.FLAG if label.startswith("--") else OriginKind.DERIVED)
        return cls(kind, label, replaced_auto=label != stored)

    def __str__(self) -> str:
        return _AUTO_PREFIX + self.label if self.replaced_auto else self.label


# These three labels are part of the format of run.json.
USER_FILE = Origin(OriginKind.FILE, "ds_config")
DEFAULT = Origin(OriginKind.DEFAULT, "default")
LAYOUT = Origin(OriginKind.LAYOUT, "for this layout")
RESUMED_RUN = Origin.from_reason("the resumed run")


class StoredValue(TypedDict):
    """One key of the effective ds_config in run.json."""

    value: Any
    origin: NotRequired[str]


def read_ds_config(name: str | Path) -> dict[str, Any]:
    """Read the file `name`, or else the bundled config or recipe with that stem or that project-relative path."""
    path = Path(name).expanduser()
    bundled = {file.stem: file for directory in BUNDLED_DIRECTORIES for file in directory.glob("*.json")}
    file = bundled.get(path.stem)
    if file and not path.is_file() and path.parts in ((file.stem,), file.parts[-2:]):
        path = file
    if not path.exists():
        raise UserError(f"There is no ds_config {str(name)!r}.{format_suggestion(path.stem, bundled)}")
    return read_settings_file(path)


def _coerce_value(key: str, value: Any, depth: int = 0) -> Any:
    """Return a deep copy of `value`, the value of `key`, without nulls and with "false" or "2e8" parsed."""
    if depth > _MAX_DEPTH:
        raise UserError(f"The ds_config is nested more than {_MAX_DEPTH} levels deep.")
    if isinstance(value, Mapping):
        return {name: _coerce_value(name, item, depth + 1) for name, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_coerce_value(key, item, depth + 1) for item in value]
    if isinstance(value, str) and not key.endswith(_TEXT_KEYS) and key not in _TEXT_SETTINGS:
        text = value.strip().lower()
        literals = {"true": True, "false": False, AUTO: AUTO}
        value = float(text) if _NUMBER.fullmatch(text) else literals.get(text, value)
        return int(value) if isinstance(value, float) and value.is_integer() else value
    return value


def _iter_leaves(block: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in block.items():
        if isinstance(value, dict):
            yield from _iter_leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


class ConfigView:
    """A read-only ds_config: nested `values`, their `origins` by dotted key, and `notes` for the user."""

    def __init__(self, values: dict[str, Any], origins: Mapping[str, Origin], notes: Sequence[str]) -> None:
        self.values, self.origins, self.notes = values, origins, notes

    def copy(self) -> "ConfigTree":
        """Return a mutable deep copy."""
        tree = ConfigTree({})
        tree.values, tree.origins, tree.notes = copy.deepcopy(self.values), dict(self.origins), list(self.notes)
        return tree

    def list_leaves(self) -> list[tuple[str, Any]]:
        return list(_iter_leaves(self.values))

    def _find_block(self, key: str, create: bool = False) -> tuple[dict[str, Any], str]:
        """Return the block that contains the dotted `key`, and the key's last name. `create` adds missing blocks."""
        block = self.values
        *path, last = key.split(".")
        for depth, name in enumerate(path):
            block = block.setdefault(name, {}) if create else block.get(name, {})
            if not isinstance(block, dict):
                raise UserError(f"ds_config: {'.'.join(path[: depth + 1])} must be a block in braces, not {block!r}.")
        return block, last

    def get(self, key: str, default: Any = None) -> Any:
        block, name = self._find_block(key)
        return block.get(name, default)

    def get_explicit(self, key: str) -> Any:
        """Return the value of `key`, or None if it is absent or "auto"."""
        return None if (value := self.get(key)) == AUTO else value

    def get_user_value(self, key: str) -> Any:
        """Return the explicit value of `key` if the user's file is its origin, else None."""
        return self.get_explicit(key) if self.origins.get(key) == USER_FILE else None

    def with_origins(self) -> dict[str, StoredValue]:
        return {key: StoredValue(value=value, origin=str(self.origins[key])) for key, value in self.list_leaves()}


class ConfigTree(ConfigView):
    """A mutable ds_config, made from a copy of `user_config`, whose values all get `origin`."""

    origins: dict[str, Origin]
    notes: list[str]

    def __init__(self, user_config: Mapping[str, Any], origin: Origin = USER_FILE) -> None:
        super().__init__(_coerce_value("", user_config), {}, [])
        self.origins = {key: origin for key, _ in self.list_leaves()}

    def freeze(self) -> ConfigView:
        """Return a read-only deep copy."""
        return ConfigView(copy.deepcopy(self.values), dict(self.origins), tuple(self.notes))

    def set_value(self, key: str, value: Any, origin: Origin) -> None:
        """Set `key` to `value`, and add a note if that overrides the user's file."""
        if (user_value := self.get_user_value(key)) not in (None, value) and origin != USER_FILE:
            self.notes.append(f"ds_config: {key} is {value!r} ({origin}), not {user_value!r}.")
        if self.get(key) != value or type(self.get(key)) is not type(value):
            block, name = self._find_block(key, create=True)
            block[name], self.origins[key] = value, origin

    def set_default(self, key: str, value: Any, origin: Origin = DEFAULT, *, only_auto: bool = False) -> None:
        """Set `key` to `value` if it is "auto" or, without `only_auto`, if it is absent."""
        if self.get(key) == AUTO:
            self.set_value(key, value, origin._replace(replaced_auto=True))
        elif self.get(key) is None and not only_auto:
            self.set_value(key, value, origin)

    def pop(self, key: str, note: str | None = None) -> Any:
        """Remove `key` and return its value, or None. `note` is the text of a warning if the key was present."""
        block, name = self._find_block(key)
        if name in block and note:
            self.notes.append(f"ds_config: {key} {note}")
        return block.pop(name, None)
