"""Keeps the output of DeepSpeed and its dependencies off the console."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def disable_deepspeed_logger() -> Iterator[None]:
    """Disable DeepSpeed's logger while a config is validated. The engine logs the same messages when it starts."""
    logger = logging.getLogger("DeepSpeed")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


@contextmanager
def redirect_stdout_to_file(path: Path) -> Iterator[None]:
    """Append file descriptor 1, which C++ code also uses, and Python warnings to `path`. The console is unaffected."""
    path.parent.mkdir(parents=True, exist_ok=True)
    sys.stdout.flush()
    original_stdout = os.dup(1)
    with path.open("a", encoding="utf-8") as file, warnings.catch_warnings():
        warnings.showwarning = lambda message, _, name, line, *_rest: print(f"{name}:{line}: {message}", file=file)
        os.dup2(file.fileno(), 1)
        try:
            yield
        finally:
            try:
                sys.stdout.flush()
            finally:
                os.dup2(original_stdout, 1)
                os.close(original_stdout)
