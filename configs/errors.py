"""The exception that commands show without a traceback."""


class UserError(Exception):
    """A mistake in a user's settings or files. The message names the cause and the remedy."""


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch's allocator for the CPU raises a plain RuntimeError."""
    return isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error)
