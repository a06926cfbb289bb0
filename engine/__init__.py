"""The loops over tasks and steps, and all that serves them."""

__version__ = "0.1.0"
