"""Output paths: numbered names, and checks that only a file with the generator's signature is replaced."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from ds_lowrank.errors import UserError

GENERATOR = "ds-lowrank report"
_HEADER_BYTES = 256  # searched for the signature


def iter_numbered_paths(path: Path) -> Iterator[Path]:
    """Yield `path`, then the same with -2, -3 and so on after its stem."""
    yield path
    yield from (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))


def check_page(path: Path, flag: str) -> None:
    _check_replaceable(path, f'<meta name="generator" content="{GENERATOR}">', flag)


def check_png(path: Path, flag: str) -> None:
    _check_replaceable(path, f"tEXtSoftware\0{GENERATOR}", flag)


def _check_replaceable(path: Path, signature: str, flag: str) -> None:
    if path.is_file():
        with path.open("rb") as file:
            if signature.encode() in file.read(_HEADER_BYTES):
                return
    if path.exists():
        raise UserError(f"{path} exists and was not written by ds-lowrank. Choose another {flag}, or remove it.")
