"""The exception that commands show without a traceback, and help in writing its message."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """A mistake in a user's settings or files. The message names the cause and the remedy."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return a sentence, led by a space, that suggests the closest known name, or nothing."""
    matches = get_close_matches(word, list(known), n=1)
    if not matches:
        return ""
    return f" Did you mean {matches[0] if matches[0].isprintable() else repr(matches[0])}?"


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether the host ran out of memory. PyTorch's CPU allocator raises a plain RuntimeError."""
    return isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error)
