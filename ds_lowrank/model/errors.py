"""The exception for invalid user input. It is defined here because an export contains only this directory."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """Invalid user input. The message names the cause and, if there is one, the fix."""


def format_suggestion(name: str, candidates: Iterable[str], cutoff: float = 0.6) -> str:
    """Return a sentence that suggests the candidate closest to `name`, or "" if no similarity reaches `cutoff`."""
    matches = difflib.get_close_matches(name.lower(), list(candidates), n=1, cutoff=cutoff)
    return f" Did you mean {matches[0]!r}?" if matches else ""
