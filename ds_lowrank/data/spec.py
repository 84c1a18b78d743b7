"""The settings that select and parse the data."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ds_lowrank.errors import UserError
from ds_lowrank.settings import DataSourceConfig

PADDING = -100
TOKEN_DTYPES = {"uint16": "<u2", "uint32": "<u4"}

Progress = Callable[[int, int | None], None]  # bytes processed, and total bytes if known


class ReadingRules(NamedTuple):
    """The features of a `reading_version`. Old versions stay, so that a resumed run reads the same sequences."""

    finds_splits: bool = False  # in plain directories, and rejects a --split that no source has
    drops_duplicates: bool = False  # a file named twice, copies of validation files, repeated demo topics
    skips_separators: bool = False  # end-of-text lines in plain text, and every repeated header in a table
    reads_token_metadata: bool = False  # llm.c's header and Megatron's index
    samples_all_files: bool = False  # when --eval-tokens limits validation
    checks_data: bool = False  # for validation excerpts, padded token files, wasteful --padded and unused flags


# Version 1 is release 0.2.0.
RULES_BY_VERSION = {1: ReadingRules(), 2: ReadingRules._make(True for _ in ReadingRules._fields)}


@dataclass(frozen=True)
class DataSpec:
    """The data to read. `sources` is --data, and the other fields are the flags of the same names."""

    sources: tuple[str, ...]
    tokenizer: str | None = None
    text_column: str | None = None
    token_dtype: str | None = None
    split: str | None = None
    stream: bool = False
    whole_files: bool = True
    reading_version: int = 2
    weights: tuple[float, ...] = ()

    @classmethod
    def from_settings(cls, source: DataSourceConfig, **overrides: Any) -> "DataSpec":
        fields = source.model_dump(include={*DataSourceConfig.model_fields, "weights"})
        fields["sources"] = fields.pop("data")
        return cls(**(fields | overrides))

    @property
    def rules(self) -> ReadingRules:
        return RULES_BY_VERSION[self.reading_version]

    def __post_init__(self) -> None:
        if isinstance(self.sources, str) or not self.sources or not all(self.sources):
            raise UserError(f"--data needs a list of files, directories, globs or hub names, not {self.sources!r}.")
        if self.reading_version not in RULES_BY_VERSION:
            raise UserError(f"--reading-version must be 1 or 2, not {self.reading_version!r}.")
        if self.token_dtype not in (None, *TOKEN_DTYPES):
            raise UserError(f"--token-dtype must be uint16 or uint32, not {self.token_dtype!r}.")
        if self.weights and len(self.weights) != len(self.sources):
            raise UserError(
                f"--weights has {len(self.weights)} and --data has {len(self.sources)}. Give each source one weight, "
                "and quote a glob, so that it counts as one source."
            )
        if not (all(weight > 0 for weight in self.weights) and math.isfinite(sum(self.weights))):
            listing = " ".join(f"{weight:g}" for weight in self.weights)
            raise UserError(f"--weights must be finite numbers above 0, not {listing}. To drop a source, omit it.")
