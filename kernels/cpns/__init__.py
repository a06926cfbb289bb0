"""The CPNS loss."""
