"""The one exception that commands show without a traceback."""


class UserError(Exception):
    """A mistake in a user's settings or files. The message names the cause and the remedy."""
