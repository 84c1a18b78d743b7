"""Parses one file of plain text, JSON Lines, CSV, Parquet or Arrow into documents."""

import bz2
import csv
import gzip
import io
import json
import lzma
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any

from ds_lowrank.data import plain_text
from ds_lowrank.data.spec import DataSpec
from ds_lowrank.errors import UserError

MAX_LINE_CHARACTERS = 1 << 26
MAX_ARRAY_CHARACTERS = 1 << 28

Cells = Iterator[tuple[int, object]]  # the line or row number, and the text column's value
Reader = Callable[[IO[bytes], str | None], Cells]


def find_column(names: Iterable[str], column: str | None) -> str:
    """Return the entry of `names` that equals `column`, or else matches it ignoring case and surrounding spaces."""
    names, column = list(names), column or "text"
    similar = (name for name in names if _normalize_name(name) == _normalize_name(column))
    matches = [name for name in names if name == column] or list(similar)
    if len(matches) > 1:
        raise ValueError(f"{len(matches)} columns are named {column!r}. Rename all but one")
    if not matches:
        listing = ", ".join(repr(name[:40]) for name in names[:20]) or "none"
        raise ValueError(f"there is no column {column!r}. The columns are {listing}. Choose one with --text-column")
    return matches[0]


def extract_documents(cells: Cells) -> Iterator[str]:
    """Yield the string cells, skip null and blank ones, and raise ValueError for any other type."""
    for number, cell in cells:
        if isinstance(cell, str):
            try:
                cell.encode()
            except UnicodeEncodeError:
                raise ValueError(f"row {number} contains an unpaired surrogate, which is not valid Unicode") from None
            if cell.strip() or isinstance(cell, plain_text.TextChunk):
                yield cell
        elif cell is not None:
            raise ValueError(f"row {number} contains {repr(cell)[:40]}, not text. Check --text-column")


def split_suffixes(path: Path) -> tuple[str, str | None]:
    """Return the format suffix and the compression suffix of `path`."""
    suffix = path.suffix.lower()
    return (Path(path.stem).suffix.lower(), suffix) if suffix in DECOMPRESSORS else (suffix, None)


class TextFile:
    """A shard that is a local file, optionally compressed."""

    def __init__(self, path: Path, spec: DataSpec) -> None:
        self.path, self.column, self.name = path, spec.text_column, str(path)
        self.suffix, self._compression = split_suffixes(path)
        self.is_plain = self.suffix in PLAIN_SUFFIXES
        self.whole_file = spec.whole_files and self.is_plain
        self.size: int | None = path.stat().st_size
        self.bytes_read = 0
        self._read = _read_whole_file if self.whole_file else READERS[self.suffix]
        # The settings that affect parsing. They are part of the corpus fingerprint.
        self.parse_options: object = None if self.whole_file else self.column or "text"
        if self.is_plain or self.suffix in (".csv", ".tsv"):
            if spec.rules.skips_separators:
                self.parse_options = (self.parse_options, spec.reading_version)
            elif self.is_plain:
                self._read = _read_one_document if self.whole_file else _read_lines
            else:
                self._read = partial(_read_table, skips_every_header=False)

    def iter_documents(self) -> Iterator[str]:
        try:
            with self.path.open("rb") as raw:
                file = DECOMPRESSORS[self._compression](raw) if self._compression else raw
                for document in extract_documents(self._read(file, self.column)):
                    self.bytes_read = raw.tell()
                    yield document
        except UnicodeDecodeError as error:
            raise UserError(f"{self.path} is not UTF-8 text. Save it as UTF-8.") from error
        except RecursionError as error:
            raise UserError(f"Cannot read {self.path}: it is nested too deeply.") from error
        except ImportError as error:
            raise UserError(f"Reading {self.path} needs the {error.name} package. Install it.") from error
        except Exception as error:  # each decompressor and parser has its own exception types
            cause = getattr(error, "strerror", None) or str(error).rstrip(".")
            raise UserError(f"Cannot read {self.path}: {cause}.") from error


def _normalize_name(name: str) -> str:
    return name.strip().casefold()


def _iter_lines(file: IO[bytes], chunk_characters: int | None = None) -> Iterator[tuple[int, str]]:
    """Yield (line number, line). With `chunk_characters`, a longer line is split and has no length limit."""
    text, number = io.TextIOWrapper(file, encoding="utf-8-sig"), 1
    try:
        for line in iter(lambda: text.readline(chunk_characters or MAX_LINE_CHARACTERS + 1), ""):
            if not chunk_characters and len(line) > MAX_LINE_CHARACTERS:
                raise ValueError(f"line {number} exceeds the limit of {MAX_LINE_CHARACTERS:,} characters. Split it")
            if "\0" in line:
                raise ValueError(f"line {number} contains a NUL byte, so this is not UTF-8 text. Save it as UTF-8")
            yield number, line
            if line.endswith("\n"):
                number += 1
    finally:
        if not file.closed:
            text.detach()  # the caller closes `file`


def _skip_blank_lines(lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in lines if not line.isspace())


def _read_lines(file: IO[bytes], column: str | None) -> Cells:
    return ((number, line.removesuffix("\n")) for number, line in _iter_lines(file))


def _read_text(file: IO[bytes], column: str | None) -> Cells:
    return ((number, line) for number, line in _read_lines(file, column) if not plain_text.is_separator(str(line)))


def _read_whole_file(file: IO[bytes], column: str | None) -> Cells:
    lines = (line for _, line in _iter_lines(file, plain_text.CHUNK_CHARACTERS))
    return enumerate(plain_text.split_documents(lines), 1)


def _read_one_document(file: IO[bytes], column: str | None) -> Cells:
    error_message = f"with --reading-version 1, a whole file is limited to {MAX_LINE_CHARACTERS:,} characters"
    yield 1, _join_lines(_iter_lines(file), MAX_LINE_CHARACTERS, error_message).strip("\n")


def _join_lines(lines: Iterable[tuple[int, str]], limit: int, error_message: str) -> str:
    buffer = io.StringIO()
    for _, line in lines:
        buffer.write(line)
        if buffer.tell() > limit:
            raise ValueError(error_message)
    return buffer.getvalue()


def _read_json(file: IO[bytes], column: str | None) -> Cells:
    """Parse JSON Lines or one array. The suffix is ambiguous: C4's shards are JSON Lines named .json.gz."""
    lines = _skip_blank_lines(_iter_lines(file))
    for index, (number, line) in enumerate(lines):
        if index == 0 and line.lstrip().startswith("["):
            yield from _read_json_array(chain([(number, line)], lines), column)
            return
        try:
            record = _parse_json(line)
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number} is not a valid JSON value ({error.msg}, column {error.colno})") from None
        yield number, _get_field(record, column, number)


def _read_json_array(lines: Iterable[tuple[int, str]], column: str | None) -> Cells:
    error_message = f"a JSON array is limited to {MAX_ARRAY_CHARACTERS:,} characters. Save it as JSON Lines"
    for number, record in enumerate(_parse_json(_join_lines(lines, MAX_ARRAY_CHARACTERS, error_message)), 1):
        yield number, _get_field(record, column, number)


# Objects stay tuples of pairs, so that a duplicate key is detected instead of overwritten.
_parse_json = json.JSONDecoder(object_pairs_hook=tuple).decode


def _get_field(record: object, column: str | None, number: int) -> object:
    if not isinstance(record, tuple):
        return record
    try:
        return dict(record)[find_column((key for key, _ in record), column)]
    except ValueError as error:
        raise ValueError(f"in row {number}, {error}") from None


def _read_table(
    file: IO[bytes], column: str | None, *, maybe_unquoted: bool = False, skips_every_header: bool = True
) -> Cells:
    """Parse CSV or TSV, with the delimiter for which the header contains the text column."""
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    lines = _iter_lines(file)
    for header_number, header_line in _skip_blank_lines(lines):  # noqa: B007 (used after the loop)
        if header_line.strip(",;\t|\n") and not header_line.lower().startswith("sep="):
            break
    else:
        return
    headers = {char: next(csv.reader([header_line], delimiter=char, skipinitialspace=True)) for char in ",;\t|"}
    column_name = _normalize_name(column or "text")
    delimiter = max(headers, key=lambda char: (column_name in map(_normalize_name, headers[char]), len(headers[char])))
    header = headers[delimiter]
    index = header.index(find_column(header, column))
    has_spaces = len(header) > 1 and all(name.startswith(" ") for name in header_line.split(delimiter)[1:])
    row_lines: list[str] = []

    def record_lines() -> Iterator[str]:
        for _, line in lines:
            row_lines.append(line)
            yield header_line if line == f"\ufeff{header_line}" and skips_every_header else line

    rows = csv.reader(
        record_lines(),
        delimiter=delimiter if len(header) > 1 else "\x1f",  # with a single column, a comma is text
        skipinitialspace=has_spaces,  # for a header such as `id, text`
        strict=True,
    )
    try:
        for row in rows:
            if maybe_unquoted and len(row_lines) > 1:
                _check_is_one_row(row_lines, header_number + rows.line_num, len(header))
            row_lines.clear()
            repeats_header = row == header and (skips_every_header or len(header) > 1)  # files joined with cat
            if repeats_header or not any(map(str.strip, row)):
                continue
            if len(row) < len(header) or any(row[len(header) :]):
                raise csv.Error(f"{len(row)} fields under a header of {len(header)}")
            yield header_number + rows.line_num, row[index]
    except csv.Error as error:
        raise ValueError(
            f"line {header_number + rows.line_num}: {error}. "
            f"Text that contains {delimiter!r}, a quote or a line break must be quoted"
        ) from None


def _check_is_one_row(lines: list[str], end_line: int, field_count: int) -> None:
    """Reject an ambiguous multi-line row: in an unquoted TSV, two stray quotes would merge the rows between them."""
    if all(line.count("\t") == field_count - 1 for line in lines if not line.isspace()):
        raise ValueError(
            f"lines {end_line - len(lines) + 1} to {end_line} may be one quoted row, or several with stray quotes. "
            "If the file is quoted, rename it to .csv. If not, save it as JSON Lines"
        )


def _read_parquet(file: IO[bytes], column: str | None) -> Cells:
    from pyarrow import parquet

    table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
    name = find_column(table.schema_arrow.names, column)
    return _iter_column_cells(table.iter_batches(256, columns=[name], use_threads=False), name)


def _read_arrow(file: Any, column: str | None) -> Cells:
    from pyarrow import ipc

    if file.peek(6).startswith(b"ARROW1"):
        table = ipc.open_file(file)
        batches = map(table.get_batch, range(table.num_record_batches))
    else:
        batches = table = ipc.open_stream(file)
    return _iter_column_cells(batches, find_column(table.schema.names, column))


def _iter_column_cells(batches: Iterable[Any], name: str) -> Cells:
    return enumerate(chain.from_iterable(batch[name].to_pylist() for batch in batches), 1)


def _open_zstd(file: IO[bytes]) -> IO[bytes]:
    import pyarrow  # the zstandard package raises no error on a truncated file

    return io.BufferedReader(pyarrow.CompressedInputStream(file, "zstd"))


DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}
PLAIN_SUFFIXES = (".txt", ".text", ".md")
READERS: dict[str, Reader] = {
    **dict.fromkeys(PLAIN_SUFFIXES, _read_text),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), _read_json),
    ".csv": _read_table,
    ".tsv": partial(_read_table, maybe_unquoted=True),
    ".parquet": _read_parquet,
    ".arrow": _read_arrow,
}
