"""The command line. Each subcommand is a module with `Flags`, `EXAMPLE` and `run`, which does the slow imports."""

import hashlib
import logging
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path

from ds_lowrank.cli.arguments import parse_arguments
from ds_lowrank.cli.host_memory import configure_gc, configure_malloc
from ds_lowrank.errors import RunError, UserError, is_out_of_memory
from ds_lowrank.settings.placement import get_placement

SUBCOMMANDS = ("train", "prepare", "profile", "plan", "sweep", "report", "eval", "export", "generate", "analyze")
_ERROR_GRACE_SECONDS = 1


@contextmanager
def _redirect_warnings(handler: logging.Handler) -> Iterator[None]:
    logger = logging.getLogger("ds_lowrank")
    previous = logger.handlers, logger.propagate
    logger.handlers, logger.propagate = [handler], False
    try:
        yield
    finally:
        logger.handlers, logger.propagate = previous


def _acquire_error_lock(message: str) -> bool:
    """Whether this is the node's first rank to report `message`. The lock is an empty file, so no rank blocks."""
    import psutil

    try:
        launcher = psutil.Process(os.getppid())
        key = hashlib.sha256(ascii((launcher.pid, launcher.create_time(), message)).encode()).hexdigest()[:16]
        Path(tempfile.gettempdir(), f"ds-lowrank-error-{key}").touch(exist_ok=False)
    except (OSError, psutil.Error) as error:
        return not isinstance(error, FileExistsError)
    return True


def _print_error(message: str) -> None:
    if get_placement().local_world_size > 1 and not _acquire_error_lock(message):
        time.sleep(_ERROR_GRACE_SECONDS)  # or the launcher would kill the rank that is printing
        return
    with suppress(OSError):
        print(f"ds-lowrank: error: {message}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand. Returns 0 on success, 2 for invalid input, 1 for a runtime failure and 130 on SIGINT."""
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # or the allocation log warns about every older block
    configure_malloc()
    configure_gc()
    try:
        subcommand, flags = parse_arguments(sys.argv[1:] if argv is None else argv, SUBCOMMANDS)
        from ds_lowrank.reporting.console import ConsoleHandler, create_console

        # A duplicate descriptor keeps the console visible while stdout is redirected to DeepSpeed's log.
        with os.fdopen(os.dup(1), "w", errors="replace") as output, _redirect_warnings(ConsoleHandler()):
            console = create_console(output, quiet=get_placement().rank != 0)
            import_module(f"{__name__}.{subcommand}").run(flags, console)
    except BrokenPipeError:
        return 1
    except (UserError, RunError, OSError) as error:
        _print_error(str(error))
        return 2 if isinstance(error, UserError | PermissionError | FileNotFoundError | NotADirectoryError) else 1
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(repr(error)):
            raise
        _print_error("Out of memory. Use a smaller --micro-batch or --seq-len, or a larger device.")
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
