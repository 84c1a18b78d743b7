"""The errors that the command line shows as one message, without a traceback."""

from ds_lowrank.model.errors import UserError, format_suggestion

__all__ = ["RunError", "UserError", "format_error", "format_suggestion", "is_out_of_memory"]

_OUT_OF_MEMORY = ("out of memory", "allocate memory", "memoryerror", "bad_alloc", "alloc_failed")


class RunError(RuntimeError):
    """A run that has started cannot continue: it diverged, ran out of memory or disk, or lost its data source."""


def format_error(error: BaseException) -> str:
    """Return the message of `error` as one line of at most 400 characters."""
    return " ".join(str(error).split())[:400] or type(error).__name__


def is_out_of_memory(text: str) -> bool:
    return any(marker in text.lower() for marker in _OUT_OF_MEMORY)
